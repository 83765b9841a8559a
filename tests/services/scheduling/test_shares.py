"""Fair share, and the packing of wide jobs among narrow ones."""

from collections import Counter

import pytest

from dirac_wms.core.errors import BadInput
from dirac_wms.db import tables
from dirac_wms.db.tables import share_tables
from dirac_wms.services.control.service import Kill
from dirac_wms.services.pilots.service import PilotUpdate
from dirac_wms.services.scheduling.fair_share import OVERDUE_SECONDS, OVERDUE_TURN
from tests.support.services import ANA, BOB, OPERATOR, TRUE, World
from tests.support.sharing import HOUR, Farm, member, sqlite_only

DAY = 24 * HOUR
ADA, BEN = member("ada", "a"), member("ben", "b")
WIDE = TRUE + "NumberOfProcessors = 8;"


@pytest.fixture
def slow_world(tmp_path):
    """Its pilots may be silent for days."""
    made = World(f"sqlite:///{tmp_path}/jobs.db", tmp_path, lease_seconds=300 * DAY)
    yield made
    made.database.close()


def owners(world, jobs):
    return Counter(world.status(job)["Owner"] for job in jobs)


def shares(world, caller=OPERATOR):
    return {(each["Group"], each["Owner"]): each for each in world.wms.overview.shares(caller)}


@pytest.mark.parametrize("weight", [2, 10])
@pytest.mark.parametrize(
    ("hours", "cores"),
    [((4, 4), (1, 1)), ((20, 2), (1, 1)), ((2, 20), (1, 1)), ((3, 3), (8, 1)), ((3, 3), (1, 8))],
    ids=["alike", "longer", "shorter", "wider", "narrower"],
)
def test_core_hours_follow_the_weights(slow_world, weight, hours, cores):
    world, began = slow_world, slow_world.now
    world.wms.shares.set_weight("a", "", weight)
    farm = Farm(
        world, [world.pilot(16) for _ in range(3)], {"ada": hours[0] * HOUR, "ben": hours[1] * HOUR}, HOUR
    )
    for caller, length, width in zip((ADA, BEN), hours, cores, strict=True):
        farm.submit(
            TRUE + f"Parameters = {48 * 24 * 5 // length // width}; NumberOfProcessors = {width};", caller
        )
    farm.run(5 * DAY)
    used = farm.core_hours(began)
    assert used["ada"] / used["ben"] == pytest.approx(weight, rel=0.03)
    assert used.total() > 0.9 * 48 * 24 * 5


@sqlite_only
def test_groups_share_first_then_their_owners_and_unused_share_goes_to_others(world):
    for name, weight in ((("a", ""), 3), (("idle", ""), 100), (("a", "ada"), 2)):
        world.wms.shares.set_weight(*name, weight)
    for caller in (ADA, member("al", "a"), BEN):
        world.submit(TRUE + "Parameters = 50;", caller)
    assert owners(world, world.pilot(40).take()) == {"ada": 20, "al": 10, "ben": 10}
    assert owners(world, world.pilot(100).take()) == {"ada": 30, "al": 40, "ben": 30}


def test_a_new_weight_holds_at_once_on_another_server(world):
    world.submit(TRUE + "Parameters = 50;", ANA)
    world.submit(TRUE + "Parameters = 50;", BOB)
    other = World(world.database.url.render_as_string(hide_password=False), world.folder)
    assert owners(world, world.pilot(10).take()) == {"ana": 5, "bob": 5}
    other.wms.shares.set_weight("", "bob", 3)
    assert owners(world, world.pilot(10).take()) == {"bob": 10}
    other.wms.shares.set_weight("", "bob", None)
    assert owners(world, world.pilot(10).take()) == {"ana": 10}
    other.database.close()


def test_use_counts_running_jobs_fades_and_survives_a_restart(world):
    job, pilot = world.submit(TRUE + "NumberOfProcessors = 4;"), world.pilot(4)
    pilot.take()
    pilot.start(job)
    world.now += 60
    assert shares(world)["users", "ana"]["CoreHours"] == pytest.approx(4 / 60, rel=1e-3)
    assert shares(world)["users", ""]["RunningCores"] == 4
    pilot.end(job)
    world.now += DAY
    world.restart()
    for who in (("users", "ana"), ("users", "")):
        assert shares(world)[who]["CoreHours"] == pytest.approx(2 / 60, rel=1e-3)
    world.submit(caller=ANA)
    fresh = world.submit(caller=BOB)
    assert world.pilot().take() == [fresh]


@sqlite_only
def test_a_job_that_began_and_ended_between_two_calls_is_charged_once(world):
    job, pilot = world.submit(TRUE + "NumberOfProcessors = 2;"), world.pilot(2)
    pilot.take()
    pilot.report(job, "started")
    pilot.end(job, send=False, wall_seconds=1800.0)
    pilot.sync(lose_reply=True)
    pilot.sync()
    assert shares(world)["users", "ana"]["CoreHours"] == 1


def test_work_taken_ahead_does_not_count_as_hours_of_cores(slow_world):
    world = slow_world
    world.submit(TRUE + "Parameters = 500;", ANA)
    quick, slow = world.pilot(), world.pilot()
    for _ in range(8):
        for job, _ in list(quick.held):
            quick.end(job, send=False, wall_seconds=0.001)
        quick.take()
    assert len(quick.held) > 10
    world.submit(TRUE + "Parameters = 5;", BOB)
    assert [world.status(pilot.take()[0])["Owner"] for pilot in (slow, world.pilot())] == ["bob", "ana"]


def test_a_newcomers_first_job_gets_the_next_slot_whatever_others_have_waiting(slow_world):
    world = slow_world
    world.submit(TRUE + "Parameters = 2000; Priority = 10;", ANA)
    pilot = world.pilot(4)
    first, *_ = pilot.take()
    newcomer = world.submit(TRUE + "Priority = 0;", BOB)
    pilot.end(first, send=False)
    assert pilot.take() == [newcomer]


@sqlite_only
def test_a_low_priority_waits_its_turn_but_does_not_starve(world):
    low = world.submit(TRUE + "Parameters = 3; Priority = 0;")
    high = world.submit(TRUE + "Parameters = 100; Priority = 10;")
    assert min(world.pilot(30).take()) > high
    world.now += OVERDUE_SECONDS
    taken = world.pilot(2 * OVERDUE_TURN).take()
    assert {place: job for place, job in enumerate(taken) if job < high} == {
        0: low + 1,
        OVERDUE_TURN: low + 2,
    }


@pytest.mark.parametrize(
    ("group", "owner", "weight", "complaint"),
    [
        ("a", "", 0, "weight must be from 0.001 to 1,000,000, not 0; to stop"),
        ("a", "", -1, "not -1"),
        ("a", "", float("nan"), "not nan"),
        ("a", "", 1e7, "not 1e\\+07"),
        ("", "", 2, "must name its group or owner"),
        ("a/b", "", 2, "the group 'a/b'"),
    ],
)
def test_an_impossible_share_is_refused(slow_world, group, owner, weight, complaint):
    with pytest.raises(BadInput, match=complaint):
        slow_world.wms.shares.set_weight(group, owner, weight)
    assert shares(slow_world) == {}


def test_the_lists_show_demand_and_sites_and_no_other_owner(world):
    world.pilot(8, site="A")
    world.pilot(2, site="B")
    world.wms.shares.set_weight("users", "bob", 3)
    world.submit(TRUE + "Parameters = 3; NumberOfProcessors = 4; Priority = 7;", ANA)
    world.submit(caller=BOB)
    (queue,) = world.wms.overview.queues(ANA)
    assert (queue["Waiting"], queue["WaitingCores"], queue["Priority"], queue["Sites"]) == (3, 12, 7, ["A"])
    assert [each["Sites"] for each in world.wms.overview.queues(OPERATOR)] == [["A"], ["A", "B"]]
    assert {who: (each["Share"], each["Waiting"]) for who, each in shares(world, ANA).items()} == {
        ("users", ""): (1, 4),
        ("users", "ana"): (0.25, 3),
    }


@sqlite_only
def test_no_share_is_due_to_somebody_whose_jobs_can_start_nowhere(world):
    world.pilot(node={"attributes": {"Model": "Z80"}}).take()
    world.submit(TRUE + 'Requirements = other.Model == "Z80";', ANA)
    world.submit(TRUE + "GPUs = 1;", BOB)
    world.submit(TRUE, ADA)
    world.wms.shares.set_limit(group="a", max_jobs=0)
    assert {who: (each["Share"], each["Waiting"]) for who, each in shares(world).items()} == {
        ("a", ""): (0, 1),
        ("a", "ada"): (0, 1),
        ("users", ""): (1, 2),
        ("users", "ana"): (1, 1),
        ("users", "bob"): (0, 1),
    }
    assert [each["Sites"] for each in world.wms.overview.queues(ANA)] == [["A"]]


def test_an_unused_queue_is_dropped_and_made_again(world):
    pilot, kept = world.pilot(), world.submit(TRUE + "GPUs = 1;")
    world.submit()
    pilot.run_all()
    world.now += DAY + 1
    world.settle()
    assert [queue.waiting for queue in world.rows(tables.queues)] == [1]
    again = world.submit()
    assert pilot.take() == [again]
    assert world.state(kept) == "Waiting"


@pytest.mark.parametrize("sender", [ANA, BOB], ids=["its own", "another's"])
def test_a_wide_job_starts_among_a_stream_of_narrow_ones_and_drains_one_pilot(slow_world, sender):
    world = slow_world
    farm = Farm(world, [world.pilot(8) for _ in range(4)], {"ana": 600, "bob": 600})
    farm.submit(TRUE + "Parameters = 900;", sender)
    farm.run(1200)
    began, wide = world.now, farm.submit(WIDE + "Priority = 2;", ANA)
    farm.run(1800)
    assert farm.start_of(wide) <= began + 900 + 120
    assert 32 * 0.5 - farm.core_hours(began).total() <= 8 * 0.25


def test_a_wide_job_of_low_priority_starts_too(slow_world):
    world = slow_world
    farm = Farm(world, [world.pilot(8)], {"ana": 1200}, tick=120)
    began, wide = world.now, farm.submit(WIDE + "Priority = 0;", ANA)
    farm.submit(TRUE + "Parameters = 200;", ANA)
    farm.run(2 * HOUR)
    assert began + OVERDUE_SECONDS <= farm.start_of(wide) <= began + OVERDUE_SECONDS + 2400


def draining(world, narrow=""):
    """An eight-core pilot that runs seven narrow jobs, and keeps its free core for a wide one."""
    stream, pilot = world.submit(TRUE + f"Parameters = 30; {narrow}"), world.pilot(8)
    pilot.end(pilot.take()[0], send=False)
    world.now += 50
    wide = world.submit(WIDE, BOB)
    assert pilot.take() == []
    return stream, pilot, wide


def test_room_is_still_made_after_a_restart(world):
    _, pilot, wide = draining(world)
    world.restart()
    assert len(world.pilot(4).take()) == 4
    for job, _ in list(pilot.held)[1:]:
        pilot.end(job, send=False)
        assert pilot.take() == []
    pilot.end(next(iter(pilot.held))[0], send=False)
    assert pilot.take() == [wide]
    assert world.rows(share_tables.reservations) == []


@pytest.mark.parametrize("event", ["killed", "started elsewhere", "too little time", "limited"])
@sqlite_only
def test_a_pilot_stops_making_room_when_that_is_of_no_use(world, event):
    _, pilot, wide = draining(world)
    options = {}
    if event == "killed":
        world.command(Kill, wide, caller=BOB)
    elif event == "started elsewhere":
        assert world.pilot(8).take() == [wide]
    elif event == "limited":
        world.wms.shares.set_limit(owner="bob", max_jobs=0)
    else:
        world.command(Kill, wide, caller=BOB)
        world.submit(WIDE + "WallTime = 100;", BOB)
        assert pilot.take() == []
        options = {"seconds_left": 99}
    assert len(pilot.take(**options)) == 1


def test_another_pilot_makes_room_once_the_first_is_gone(world):
    world.submit(TRUE + "Parameters = 8;")
    second = world.pilot(8)
    second.take()
    _, first, _ = draining(world)
    world.wms.pilots.update(OPERATOR, [PilotUpdate(first.id, ended="gone")])
    second.end(next(iter(second.held))[0], send=False)
    assert second.take() == []


def test_jobs_that_will_end_in_time_fill_the_gap(world):
    _, pilot, _ = draining(world, "WallTime = 1000;")
    world.submit(TRUE + "WallTime = 951; Priority = 9;")
    brief = world.submit(TRUE + "WallTime = 950;")
    assert pilot.take() == [brief]


@sqlite_only
def test_a_job_that_lacks_memory_keeps_only_memory_free(world):
    world.submit(TRUE + "Parameters = 30; Memory = 1000;")
    pilot = world.pilot(8, memory_mb=4000)
    pilot.end(pilot.take()[0], send=False)
    large = world.submit(TRUE + "Memory = 3000;", BOB)
    light = world.submit(TRUE + "Parameters = 5;")
    assert pilot.take() == list(range(light + 1, light + 6))
    for job, _ in list(pilot.held)[:2]:
        pilot.end(job, send=False)
    assert pilot.take() == [large]
