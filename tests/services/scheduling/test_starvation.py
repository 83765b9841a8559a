"""Under a full limit, the job whose turn it is starts although it fits none of the pilots that fill it."""

import math

import pytest

from dirac_wms.services.control.service import Kill
from dirac_wms.services.pilots.service import PilotUpdate
from dirac_wms.services.scheduling.aging import NEGLECT_SECONDS
from dirac_wms.services.scheduling.demand import PATIENCE_SECONDS
from tests.support.grid import MAX_IDLE, TICK, Grid
from tests.support.services import ANA, BOB, LEASE, OPERATOR, TRUE, World, open_ce
from tests.support.sharing import HOUR, member, sqlite_only

STREAM = TRUE + 'Parameters = 200; Site = "A";'
AT_B = TRUE + 'Site = "B";'
# Far longer than a pilot would wait by itself.
LONG = 4 * MAX_IDLE
# For a pilot's submission, its time in the batch queue, and the longest job that it may have to wait for.
BOUND = 600 + 1.5 * LONG + 3 * TICK


@pytest.fixture
def grid(tmp_path):
    """Two servers, which share nothing but the database."""
    worlds = [World(f"sqlite:///{tmp_path}/jobs.db", tmp_path, lease_seconds=1000 * HOUR) for _ in range(2)]
    yield Grid(worlds)
    for world in worlds:
        world.database.close()


def fill(grid, limit=None, jdl=STREAM, **shape):
    """Ana's jobs fill a limit of four at site A, and would do so for days."""
    ce = grid.ce("A", **shape)
    grid.worlds[0].wms.shares.set_limit(**limit or {"group": "users", "max_jobs": 4})
    grid.submit(jdl, ANA, LONG)
    grid.run(HOUR)
    assert grid.loads[-1] == {"ana": 4}
    return ce


def wait_of(grid, jdl, caller=BOB, most=BOUND):
    began, job = grid.now, grid.submit(jdl, caller, LONG)
    grid.run(most + TICK, until=lambda: job in grid.starts)
    return grid.starts.get(job, math.inf) - began


@pytest.mark.parametrize("server", [0, 1], ids=["one server", "two servers"])
@pytest.mark.parametrize("mode", ["pilot", "direct"])
@pytest.mark.parametrize("rivals", [False, True], ids=["idle", "busy"])
def test_a_job_that_fits_only_another_site_starts(grid, server, mode, rivals):
    fill(grid)
    there = grid.ce("B", most=2, server=server, mode=mode)
    if rivals:
        # No limit keeps these back, so they take whatever slot isn't kept.
        grid.submit(AT_B + "Parameters = 200;", member("cy", "other"), 1000)
        grid.worlds[0].wms.shares.set_weight("other", "", 0.01)
        grid.run(HOUR)
    assert wait_of(grid, AT_B, most=BOUND + rivals * 1500) <= BOUND + rivals * 1500
    assert max(load["ana"] + load["bob"] for load in grid.loads) == 4
    assert rivals or (there.submitted, there.left_unused) == (int(mode == "pilot"), 0)


@pytest.mark.parametrize(
    ("limit", "first", "second", "wish"),
    [
        ({"site": "A", "max_jobs": 4}, {}, {"gpus": 1}, "GPUs = 1;"),
        ({"site": "A", "max_jobs": 4}, {"mode": "direct"}, {"gpus": 1}, "GPUs = 1;"),
        ({"group": "users", "max_jobs": 4}, {"banned_users": ["bob"]}, {}, ""),
        ({"group": "users", "max_jobs": 4}, {"cores": 8}, {"memory_mb": 64000}, "Memory = 32000;"),
    ],
    ids=["site", "direct", "ban", "memory"],
)
def test_a_job_that_fits_only_another_ce_starts(grid, limit, first, second, wish):
    fill(grid, limit, **first)
    there = grid.ce("A", name="other", most=1, **second, owners=["bob"])
    assert wait_of(grid, TRUE + wish) <= BOUND
    assert (grid.most_jobs, there.submitted) == (4, 1)


@pytest.mark.parametrize("mode", ["pilot", "direct"])
def test_cores_are_saved_up_across_servers_and_call_for_no_narrow_pilots(grid, mode):
    narrow = fill(grid, {"group": "users", "max_cores": 4})
    grid.ce("B", cores=4, server=1, mode=mode)
    assert wait_of(grid, AT_B + "NumberOfProcessors = 4;") <= BOUND
    assert (grid.most_cores, narrow.submitted) == (4, 4)


def test_a_job_that_needs_a_fresh_pilot_gets_one(grid):
    fill(grid, jdl=STREAM + f"WallTime = {int(1.5 * LONG)};", cores=8, seconds=24 * HOUR)
    grid.run(2 * HOUR)
    assert wait_of(grid, TRUE + f"WallTime = {22 * HOUR};") <= BOUND


def test_two_full_limits_give_their_room_together(grid):
    fill(grid)
    grid.ce("B", server=1)
    grid.worlds[0].wms.shares.set_limit(site="B", max_jobs=2)
    grid.worlds[0].wms.shares.set_weight("other", "", 0.01)
    grid.submit(AT_B + "Parameters = 200;", member("cy", "other"), LONG)
    grid.run(HOUR)
    assert wait_of(grid, AT_B) <= BOUND
    assert grid.most_jobs == 6


def test_an_owners_job_of_low_priority_starts_once_it_is_overdue(grid):
    fill(grid, {"owner": "ana", "max_jobs": 4})
    grid.ce("B", server=1)
    assert HOUR <= wait_of(grid, AT_B + "Priority = 0;", ANA, HOUR + BOUND) <= HOUR + BOUND


def test_a_pilot_that_never_starts_costs_the_limit_nothing_and_holds_up_nobody(grid):
    fill(grid, jdl=STREAM + f"WallTime = {int(1.5 * LONG)};", seconds=2 * LONG)
    stuck = grid.ce("A", name="stuck", gpus=1, queue_seconds=math.inf, owners=["cy"])
    grid.ce("B")
    grid.submit(TRUE + "GPUs = 1; Parameters = 9;", member("cy", "users"), LONG)
    assert wait_of(grid, AT_B, most=2 * BOUND) <= 2 * BOUND
    grid.loads.clear()
    grid.run(8 * HOUR)
    assert sum(load.total() for load in grid.loads) > 0.75 * 4 * len(grid.loads)
    assert max(load.total() for load in grid.loads[-40:]) == 4
    assert len(stuck.pilots) <= 4 and stuck.submitted <= 12


def test_two_sites_come_to_share_a_limit_by_weight(grid):
    here = fill(grid, {"group": "users", "max_jobs": 4})
    there = grid.ce("B", server=1)
    grid.worlds[0].wms.shares.set_weight("", "bob", 3)
    grid.submit(AT_B + "Parameters = 200;", BOB, LONG)
    grid.run(30 * HOUR)
    ana, bob = (sum(load[owner] for load in grid.loads) for owner in ("ana", "bob"))
    assert bob / ana == pytest.approx(3, rel=0.15)
    assert ana + bob > 0.9 * 4 * len(grid.loads)
    assert grid.most_jobs == 4
    assert here.left_unused + there.left_unused <= 2


@pytest.mark.parametrize("cores", [1, 2], ids=["narrow", "wide"])
def test_a_job_starts_where_its_owner_is_behind_for_what_they_use_elsewhere(grid, cores):
    grid.ce("A", cores=16, most=1)
    grid.ce("B", cores=2, most=1)
    grid.submit(STREAM, ANA, 40 * HOUR)
    grid.submit(AT_B + "Parameters = 200;", BOB, LONG)
    grid.run(HOUR)
    waited = wait_of(grid, AT_B + f"NumberOfProcessors = {cores};", ANA, 30 * HOUR)
    assert NEGLECT_SECONDS <= waited <= NEGLECT_SECONDS + HOUR + 2 * BOUND


def outweighed(grid, limit, **shape):
    """Ana's jobs fill a limit, and Bob is behind her for ever for what he runs at a third site."""
    grid.ce("C", cores=16, most=1)
    grid.submit(TRUE + 'Parameters = 200; Site = "C"; JobType = "Other";', BOB, 200 * HOUR)
    grid.ce("A", **shape)
    grid.worlds[0].wms.shares.set_limit(**limit)
    grid.submit(STREAM + 'JobType = "Rare";', ANA, 2 * LONG)
    grid.run(3 * HOUR)
    assert grid.loads[-1] == {"ana": 4, "bob": 16}


@pytest.mark.parametrize("mode", ["pilot", "direct"])
@pytest.mark.parametrize(
    ("most", "wish"),
    [("max_jobs", 'Site = "B";'), ("max_cores", 'Site = "A"; NumberOfProcessors = 4;')],
    ids=["elsewhere", "wide"],
)
def test_a_neglected_job_starts_under_a_limit_that_is_always_full(grid, mode, most, wish):
    outweighed(grid, {"job_type": "Rare", most: 4}, cores=8, mode=mode)
    there = grid.ce("B", server=1, mode=mode)
    began = grid.now
    waited = wait_of(grid, TRUE + wish + 'JobType = "Rare";', most=30 * HOUR)
    assert NEGLECT_SECONDS <= waited <= NEGLECT_SECONDS + HOUR + 2 * BOUND
    assert (grid.most_cores, there.left_unused) == (20, 0)
    loads = grid.loads[-int((grid.now - began) // TICK) :]
    assert sum(load["ana"] for load in loads) > 0.9 * 4 * len(loads)


def test_a_neglected_campaign_under_a_full_limit_gets_one_job_and_one_pilot_a_day(grid):
    outweighed(grid, {"job_type": "Rare", "max_jobs": 4})
    there = grid.ce("B", server=1)
    campaign = grid.submit(AT_B + 'JobType = "Rare"; Parameters = 9;', BOB, LONG)
    grid.run(60 * HOUR)
    assert sum(job > campaign for job in grid.starts) == 2
    assert there.submitted == 2


def full(world, **limit):
    """Two pilots at A fill a limit, and the turn is that of a job for B."""
    world.submit(STREAM)
    world.wms.shares.set_limit(group="users", **limit or {"max_jobs": 2})
    busy = [world.pilot(), world.pilot()]
    assert all(pilot.take() for pilot in busy)
    return busy[0], world.submit(AT_B, BOB)


def demand(world, site="B"):
    world.wms.pilots.register_ces(OPERATOR, site, [open_ce("ce")])
    return world.wms.pilots.demand(site, [open_ce("ce")])["ce"]


def end_a_job(pilot):
    pilot.end(next(iter(pilot.held))[0], send=False)
    return pilot.take()


def test_one_pilot_waits_and_why_says_so(world):
    busy, job = full(world)
    assert (demand(world), demand(world, "A")) == (1, 0)
    waiter, spare = world.pilot(site="B"), world.pilot(site="B")
    assert ("stay" in waiter.sync(), "stay" in spare.sync(), demand(world)) == (True, False, 0)
    (cause,) = world.wms.why.job(BOB, job)["Causes"]
    assert (cause["Kind"], f"pilot {waiter.id} at B waits" in cause["Help"]) == ("limit", True)
    assert cause["Line"]["Place"] == 1
    assert world.wms.why.job(ANA, job - 1)["Causes"][0]["Line"]["Place"] == 199
    world.restart()
    assert end_a_job(busy) == []
    (behind,) = world.wms.why.job(ANA, job - 1)["Causes"]
    assert behind["Kind"] == "limit"
    assert behind["Reason"].endswith("it has 1 and 1 promised to jobs ahead of it")
    assert world.wms.why.job(BOB, job)["Causes"][0]["Sites"][0]["Eligible"]
    assert (waiter.take(), "stay" in waiter.sync()) == ([job], False)


@pytest.mark.parametrize(
    "fate", ["leaves", "retires", "falls silent", "is banned", "job killed", "limit of 0"]
)
@pytest.mark.parametrize("mode", ["pilot", "direct"])
@sqlite_only
def test_no_room_is_kept_for_a_wait_that_has_become_useless(world, mode, fate):
    busy, job = full(world)
    waiter, offer = world.pilot(site="B", mode=mode), {"batch_slots": 1} if mode == "direct" else {}
    assert waiter.sync(**offer)["stay"]
    if fate == "leaves":
        waiter.sync(leaving="told to")
    elif fate == "retires":
        waiter.sync(free=False)
    elif fate == "falls silent":
        world.pass_time(4 * LEASE, [busy])
    elif fate == "is banned":
        world.wms.pilots.register_ces(OPERATOR, "B", [open_ce("ce", mode=mode, banned_users=["bob"])])
    elif fate == "job killed":
        world.command(Kill, job, caller=BOB)
    else:
        world.wms.shares.set_limit(owner="bob", max_jobs=0)
    if fate in ("is banned", "job killed", "limit of 0"):
        assert "stay" not in waiter.sync(**offer)
    assert len(end_a_job(busy)) == 1
    assert fate != "falls silent" or len(world.pilot().take()) == 1


@pytest.mark.parametrize(
    "limit",
    [{"group": "users", "max_jobs": 0}, {"group": "users", "max_jobs": 1}, {"owner": "bob", "max_cores": 0}],
    ids=["0", "below what runs", "another of 0"],
)
@sqlite_only
def test_no_pilot_waits_for_a_limit_that_will_give_no_room(world, limit):
    full(world)
    world.wms.shares.set_limit(**limit)
    assert (demand(world), "stay" in world.pilot(site="B").sync()) == (0, False)


@sqlite_only
def test_no_pilot_waits_where_the_room_comes_by_itself_or_for_a_job_out_of_turn(world):
    busy, job = full(world)
    world.command(Kill, job, caller=BOB)
    anywhere = world.submit(TRUE, BOB)
    world.submit(AT_B, ANA)
    assert (demand(world), "stay" in world.pilot(site="B").sync()) == (0, False)
    assert end_a_job(busy) == [anywhere]


@sqlite_only
def test_a_pilot_that_makes_room_keeps_the_jobs_part_of_a_limit_too(world):
    world.submit(TRUE + "Parameters = 9;")
    world.wms.shares.set_limit(group="users", max_jobs=2)
    wide = world.pilot(2)
    wide.take()
    world.submit(TRUE + "NumberOfProcessors = 2;", BOB)
    assert end_a_job(wide) == world.pilot().take() == []


@sqlite_only
def test_pilots_that_do_not_start_leave_a_limit_to_the_sites_other_ces(world):
    shapes = [open_ce("stuck"), open_ce("ce")]
    world.wms.pilots.register_ces(OPERATOR, "A", shapes)
    world.wms.shares.set_limit(site="A", max_jobs=2)
    world.submit(STREAM)
    for batch_id in "12":
        made = world.wms.pilots.create(OPERATOR, "A", "stuck")
        world.wms.pilots.update(OPERATOR, [PilotUpdate(made["id"], batch_id)])
    assert world.wms.pilots.demand("A", shapes) == {"stuck": 0, "ce": 0}
    world.now += PATIENCE_SECONDS + 1
    assert world.wms.pilots.demand("A", shapes) == {"stuck": 0, "ce": 2}
