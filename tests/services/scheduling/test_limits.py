"""Limits on the jobs and cores that run at once."""

import threading
from collections import Counter

import pytest

from dirac_wms.core.errors import BadInput, NotFound
from dirac_wms.db.tables import share_tables
from dirac_wms.services.control.service import Kill
from tests.support.services import ANA, BOB, LEASE, OPERATOR, TRUE, World, open_ce
from tests.support.sharing import member, sqlite_only

MANY = TRUE + "Parameters = 10;"


@pytest.mark.parametrize(
    ("limit", "at_a", "at_b"),
    [
        ({"owner": "ana", "max_jobs": 3}, 23, 0),
        ({"group": "users", "max_jobs": 3}, 13, 0),
        ({"job_type": "MERGE", "max_cores": 5}, 22, 0),
        ({"site": "A", "max_jobs": 3}, 3, 27),
        ({"site": "A", "owner": "bob", "max_cores": 0}, 20, 10),
        ({"group": "other", "owner": "ana", "max_jobs": 0}, 30, 0),
    ],
)
@sqlite_only
def test_matching_and_demand_keep_to_a_limit(world, limit, at_a, at_b):
    world.submit(MANY, ANA)
    world.submit(MANY, BOB)
    world.submit(MANY + 'JobType = "Merge"; NumberOfProcessors = 2;', member("cy", "other"))
    pilots = {site: world.pilot(2, site=site, mode="direct") for site in "AB"}
    world.wms.shares.set_limit(**limit)
    shape = open_ce("pilots", cores=1000)
    for site, expected in (("A", at_a), ("B", at_b)):
        assert world.wms.pilots.demand(site, [shape]) == {"pilots": min(expected, 1)}
        assert len(pilots[site].take(batch_slots=100)) == expected
        assert world.wms.pilots.demand(site, [shape]) == {"pilots": 0}


@sqlite_only
def test_demand_asks_only_for_the_pilots_that_a_limit_leaves_work_for(world):
    world.submit(MANY)
    pilot = world.pilot()
    pilot.take()
    world.wms.shares.set_limit(owner="ana", max_jobs=4)
    assert world.wms.pilots.demand("A", [pilot.shape]) == {"ce": 3}


def test_a_site_limit_counts_what_ran_before_it_and_whatever_ends_a_job(world):
    world.submit(MANY)
    pilot = world.pilot(8)
    first, second, third, *_ = world.pilot(4).take()
    world.wms.shares.set_limit(site="A", max_jobs=3)
    world.command(Kill, first)
    assert pilot.take() == []
    world.command(Kill, second, third)
    taken = pilot.take()
    assert len(taken) == 2
    world.restart()
    pilot.end(taken[0], send=False)
    assert len(pilot.take()) == 1
    assert [(each["Jobs"], each["MaxJobs"]) for each in world.wms.overview.limits(BOB)] == [(3, 3)]
    world.wms.shares.set_limit(site="A", max_jobs="none")
    assert len(pilot.take()) == 3
    assert world.rows(share_tables.site_loads) == []


@sqlite_only
def test_work_taken_ahead_keeps_to_a_limit(world):
    world.submit(TRUE + "Parameters = 200;")
    world.wms.shares.set_limit(owner="ana", max_jobs=6)
    pilot, most = world.pilot(), 0
    for _ in range(30):
        for job, _ in list(pilot.held)[:1]:
            pilot.end(job, send=False, wall_seconds=0.001)
        pilot.take()
        most = max(most, len(pilot.held))
    assert most in (5, 6)


@sqlite_only
def test_a_held_call_hears_when_a_limit_has_room_again(world):
    world.submit(MANY + "MaxRunning = 1;")
    busy, idle = world.pilot(), world.pilot()
    (job,), call = busy.take(), idle.call()
    world.wms.match_maker.sync([call])
    assert world.wms.match_maker.would_get_jobs([call]) == []
    world.news.clear()
    busy.end(job, send=False)
    busy.sync(free=False)
    assert any(news.waiting for news in world.news)
    assert world.wms.match_maker.would_get_jobs([call]) == [call]


@sqlite_only
def test_narrow_jobs_do_not_keep_a_wide_one_out_of_a_limit_on_cores(world):
    world.submit(TRUE + "Parameters = 30;")
    pilot = world.pilot(16)
    world.wms.shares.set_limit(group="users", max_cores=4)
    running = pilot.take()
    wide, taken = world.submit(TRUE + "NumberOfProcessors = 4;", BOB), []
    world.submit(TRUE + "NumberOfProcessors = 5;", member("cy", "users"))
    for job in running:
        pilot.end(job, send=False)
        taken += pilot.take()
    assert taken == [wide]
    pilot.end(wide, send=False)
    assert len(pilot.take()) == 4


@sqlite_only
def test_cores_under_a_limit_are_saved_up_past_jobs_of_middling_width(world):
    """No one job's end admits either width, so no reservation is made at first."""
    world.submit(TRUE + "Parameters = 4;")
    pilot = world.pilot(16)
    world.wms.shares.set_limit(group="users", max_cores=4)
    running = pilot.take()
    wide, taken = world.submit(TRUE + "NumberOfProcessors = 4;", BOB), []
    world.submit(MANY + "NumberOfProcessors = 2;")
    for job in running:
        pilot.end(job, send=False)
        taken += pilot.take()
    assert taken == [wide]


@pytest.mark.parametrize(
    ("limit", "wish"),
    [({"max_jobs": 4}, 'Site = "B";'), ({"max_cores": 4}, "NumberOfProcessors = 4;")],
    ids=["elsewhere", "wide"],
)
@pytest.mark.parametrize("fate", ["waits", "leaves", "falls silent"])
@sqlite_only
def test_a_limits_room_is_kept_for_the_idle_pilot_whose_job_has_the_turn(world, limit, wish, fate):
    world.submit(TRUE + 'Parameters = 30; Site = "A";')
    world.wms.shares.set_limit(group="users", **limit)
    narrow = {pilot.take()[0]: pilot for pilot in [world.pilot() for _ in range(4)]}
    other, idle = world.submit(TRUE + wish, BOB), world.pilot(4, site="B")
    assert idle.take() == []
    if fate == "leaves":
        idle.sync(leaving="idle")
    world.pass_time(2 * LEASE if fate == "falls silent" else 0, narrow.values())
    taken = []
    for job, pilot in narrow.items():
        pilot.end(job, send=False)
        taken += pilot.take() + (idle.take() if fate == "waits" else [])
    assert (other in taken) == (fate == "waits")
    assert len(taken) == (1 if other in taken and "max_cores" in limit else 4)


@pytest.mark.parametrize("limit", [{"owner": "ana"}, {"site": "A"}, None], ids=["owner", "site", "parent"])
def test_servers_that_share_a_database_never_pass_a_limit(world, limit):
    url = world.database.url.render_as_string(hide_password=False)
    worlds = [world, World(url, world.folder), World(url, world.folder)]
    world.submit(TRUE + "Parameters = 90;" + ("" if limit else "MaxRunning = 5;"))
    pilots = [each.pilot(4) for each in worlds]
    if limit:
        world.wms.shares.set_limit(**limit, max_jobs=5)
    together, taken = threading.Barrier(len(pilots), timeout=60), Counter()

    def work(pilot):
        for turn in range(12):
            together.wait()
            taken[turn, pilot.id] = len(pilot.take())
            together.wait()
            for job, _ in list(pilot.held):
                pilot.end(job, send=False)
            pilot.sync(free=False)

    threads = [threading.Thread(target=work, args=[pilot]) for pilot in pilots]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [sum(taken[turn, pilot.id] for pilot in pilots) for turn in range(12)] == [5] * 12
    for other in worlds[1:]:
        other.database.close()


def test_each_part_of_a_limit_is_set_by_itself_and_only_its_owner_sees_it(world):
    world.wms.shares.set_limit(owner="ana", job_type="Test", max_jobs=5)
    world.wms.shares.set_limit(owner="ana", job_type="test", max_cores=7)
    assert [(each["MaxJobs"], each["MaxCores"]) for each in world.wms.overview.limits(ANA)] == [(5, 7)]
    assert world.wms.overview.limits(BOB) == []


@pytest.mark.parametrize(
    ("limit", "complaint"),
    [
        ({"max_jobs": 1}, "must name its group, owner, site or job type"),
        ({"owner": "ana"}, "needs a number of jobs or of cores"),
        ({"owner": "ana", "max_jobs": -1}, "limit on jobs must be from 0"),
        ({"owner": "ana", "max_cores": 10**20}, "limit on cores must be from 0"),
        ({"site": "nort", "max_jobs": 1}, "unknown site 'nort'; the nearest is 'north'"),
        ({"owner": " ana", "max_jobs": 1}, "the owner ' ana'"),
        ({"owner": "ana", "max_jobs": "none"}, "no such limit"),
    ],
)
def test_an_impossible_limit_is_refused(tmp_path, limit, complaint):
    world = World(f"sqlite:///{tmp_path}/jobs.db", tmp_path)
    world.pilot(site="north")
    with pytest.raises((BadInput, NotFound), match=complaint):
        world.wms.shares.set_limit(**limit)
    assert world.wms.overview.limits(OPERATOR) == []
