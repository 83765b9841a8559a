"""Who goes next: for threads, for SQLite's writer, and by rate."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from dirac_wms.api.http.admission import Admission, Overloaded, Rates
from dirac_wms.api.http.threads import FairPool
from dirac_wms.core.limits import MB
from dirac_wms.db.writer import Writer
from dirac_wms.services.common.settings import Limits


def test_parties_take_turns_at_the_threads():
    pool, go, order = FairPool(1, "test"), threading.Event(), []
    futures = [pool.submit("ana", go.wait)]
    futures += [pool.submit(name, lambda name=name: order.append(name)) for name in "aaaabbc"]
    failed = pool.submit("d", lambda: 1 / 0)
    go.set()
    wait(futures)
    pool.shutdown()
    assert "".join(order) == "abcabaa"
    assert isinstance(failed.exception(), ZeroDivisionError)
    assert pool.waiting == 0


def test_pilots_writes_overtake_users_but_not_for_ever():
    gate, writer, order = Admission(Limits(), 100, lambda: 0), Writer(), []
    begun, go = threading.Event(), threading.Event()
    writer.submit(lambda: (begun.set(), go.wait()))
    begun.wait()
    for lane, letter in [(gate.users, "u")] * 3 + [(gate.pilots, "p")] * 10:
        lane.work.submit("x", lambda letter=letter: writer.submit(lambda: order.append(letter))).result()
    go.set()
    writer.shutdown()
    gate.close()
    assert "".join(order) == "ppppppppuppuu"


def test_a_rate_allows_a_burst_and_then_says_how_long_to_wait():
    rates = Rates(per_second=0.5, burst=3)
    assert [rates.take("ana", 100) for _ in range(5)] == [0, 0, 0, 2, 2]
    assert rates.take("bob", 100) == 0
    assert [rates.take("ana", now) for now in (101, 102, 102)] == [1, 0, 2]
    assert [rates.take("ana", 1000) for _ in range(4)] == [0, 0, 0, 2]


def test_unknown_tokens_from_one_address_leave_room_for_others():
    def look_up():
        gate = Admission(Limits(body_mb=1), 100, lambda: 0)
        for _ in range(4):
            gate.admit_stranger("a", MB // 10)
        with pytest.raises(Overloaded):
            gate.admit_stranger("a", MB // 5)
        gate.admit_stranger("b", MB // 5)

    # A ticket marks its thread's context as that party's.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(look_up).result()
