import gc
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from dirac_wms import jdl
from dirac_wms.core import pacing
from dirac_wms.core.errors import JdlError, Unavailable
from dirac_wms.core.pacing import BURST_SECONDS, SHARE, Pacer, TooManySteps, at_most, pace, without_waiting
from tests.support.costly import listing

TRUE = 'Executable = "/bin/true";'


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now, thread_time=lambda: 0.0)
    monkeypatch.setattr(pacing, "time", clock)
    return clock


def test_an_owner_who_is_alone_never_waits_and_owes_nothing(clock):
    pacer = Pacer()
    pacer.serve("ana")
    pacer.charge("ana", 60)
    assert pacer.delay("ana") == 0
    pacer.serve("bob")
    assert pacer.delay("ana") == 0


@pytest.mark.parametrize(("seconds", "leaves_a_gap"), [(0.01, False), (1, True)])
def test_long_pieces_of_work_leave_gaps_for_somebody_who_was_there_lately(clock, seconds, leaves_a_gap):
    pacer = Pacer()
    pacer.serve("bob")
    clock.now += 2
    for _ in range(100):
        pacer.charge("ana", seconds)
    assert (pacer.delay("ana") > 0) is leaves_a_gap


def test_beside_another_an_owner_gets_a_share_and_the_other_is_not_slowed(clock):
    pacer, worked = Pacer(), 0.0
    while clock.now < 200:
        pacer.serve("bob")
        pacer.serve("ana")
        if (delay := pacer.delay("ana")) < 1e-6:
            pacer.charge("ana", delay := 0.02)
            worked += delay
        clock.now += delay
        assert pacer.delay("bob") == 0
    assert worked == pytest.approx(BURST_SECONDS + 100 * SHARE, abs=0.05)
    clock.now += 0.25
    assert pacer.delay("ana") == 0


def test_heavy_users_do_not_hold_each_other_back(clock):
    pacer = Pacer()
    for _ in range(3):
        for owner in ("ana", "bob"):
            pacer.charge(owner, 1)
            pacer.serve(owner)
    assert (pacer.delay("ana"), pacer.delay("bob")) == (0, 0)


def test_a_stop_ends_long_work_but_not_within_a_transaction():
    pacer = Pacer()
    pacer.stop()
    with pacer.charging("ana", may_wait=True):
        with without_waiting():
            pace(10_000)
        with pytest.raises(Unavailable, match="stopping"):
            jdl.parse(f"{TRUE} Parameters = {listing(map(str, range(1000)))};")


@pytest.mark.parametrize(
    "rest",
    [
        f"Parameters = {listing(map(str, range(2000)))};",
        f'Arguments = "{"a " * 2000}";',
        f'JobName = "{"%j" * 2000}";',
        f'Requirements = "member(1, {{{"1," * 2000}1}})";',
        "".join(f"Own{n} = 1;" for n in range(2000)),
    ],
    ids=["list", "line", "placeholders", "expression", "attributes"],
)
def test_any_long_parse_can_be_cut_short(rest):
    with pytest.raises(TooManySteps), at_most(1000):
        jdl.parse(TRUE + rest)
    with at_most(1000):
        assert jdl.parse(TRUE).count == 1


class Requests:
    """Each parses a JDL in a thread of its own, and then keeps it until it is told to end."""

    def __init__(self, pool):
        self.pacer, self.parsed, self._pool, self.ends = Pacer(), [], pool, {}

    def start(self, name, items):
        def work():
            with self.pacer.serving_request(name.split()[0]):
                jdl.parse(f"{TRUE} Own = {{{'1,' * items}1}};")
                self.parsed.append(name)
                assert end.wait(90)

        end = self.ends[name] = threading.Event()
        return self._pool.submit(work)

    def await_lines(self, owner, own, shared, parsed):
        deadline = time.monotonic() + 90
        while [*map(len, self.pacer.semaphores_for(owner, 10**9)), len(self.parsed)] != [own, shared, parsed]:
            assert time.monotonic() < deadline
            time.sleep(0.005)


@pytest.fixture
def requests(monkeypatch):
    monkeypatch.setattr(pacing, "LARGE_STEPS", 500)
    monkeypatch.setattr(pacing, "HUGE_STEPS", 3000)
    with ThreadPoolExecutor(8) as pool:
        requests = Requests(pool)
        yield requests
        for end in requests.ends.values():
            end.set()


def test_an_owners_large_jdls_are_parsed_one_at_a_time_while_others_pass(requests):
    for count in (1, 2, 3):
        requests.start(f"ana {count}", 150)
        requests.await_lines("ana", count, 0, 1)
    requests.start("ana small", 1)
    requests.await_lines("ana", 3, 0, 2)
    requests.start("bob", 150)
    requests.await_lines("bob", 1, 0, 3)
    requests.ends["ana 1"].set()
    requests.await_lines("ana", 2, 0, 4)
    assert requests.parsed == ["ana 1", "ana small", "bob", "ana 2"]


def test_two_huge_jdls_are_parsed_at_a_time_and_a_stop_ends_the_wait(requests):
    for count, owner in enumerate(["ana", "bob", "cy"], 1):
        requests.start(owner, 600)
        requests.await_lines(owner, 1, count, min(count, 2))
    last = requests.start("di", 600)
    requests.await_lines("di", 1, 4, 2)
    requests.start("ed", 150)
    requests.await_lines("ed", 1, 4, 3)
    requests.ends["bob"].set()
    requests.await_lines("bob", 0, 3, 4)
    assert requests.parsed == ["ana", "bob", "ed", "cy"]
    requests.pacer.stop()
    with pytest.raises(Unavailable, match="stopping"):
        last.result(90)
    requests.await_lines("di", 0, 2, 4)


def test_a_jdl_that_is_refused_gives_its_place_up():
    pacer = Pacer()
    with pytest.raises(JdlError), pacer.serving_request("ana"):
        jdl.parse(f"Own = {{{'1,' * 10_000}")
    assert [*map(len, pacer.semaphores_for("ana", 10**9))] == [0, 0]


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("#\n" * 50_000 + 'Own = "a";', "a"),
        ('Own = "' + "\\n" * 50_000 + '";', "\n" * 50_000),
        ("Own = \u201c" + "\\n" * 50_000 + "\u201d;", "\n" * 50_000),
        ('Own = "' + "\\342\\202\\254" * 20_000 + '";', "\u20ac" * 20_000),
        ("'" + "\\t" * 50_000 + "' = 1; Own = 2;", 2),
        ('InputSandbox = "' + " " * 100_000 + 'a,b"; Own = 2;', 2),
    ],
    ids=["comments", "escapes", "curly", "octal", "name", "commas"],
)
def test_no_single_match_takes_memory_for_each_repetition(written, value):
    tracemalloc.start()
    try:
        description = jdl.parse(TRUE + written, dialect="dirac")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert description.attributes(0)["Own"] == value
    assert peak < 25 * len(written)


def test_the_full_collection_of_a_large_heap_waits_for_a_quiet_moment(clock):
    pacer, before = Pacer(), gc.get_threshold()
    with pacer.charging("ana", may_wait=True):
        pace(10**6)
    try:
        clock.now += 60
        pacer.serve("bob")
        pacer.collect()
        assert gc.get_threshold()[2] > before[2]
    finally:
        clock.now += 60
        pacer.collect()
    assert gc.get_threshold() == before
