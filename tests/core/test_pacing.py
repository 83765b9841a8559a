import gc
from types import SimpleNamespace

import pytest

from dirac_wms import jdl
from dirac_wms.core import pacing
from dirac_wms.core.errors import Unavailable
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
