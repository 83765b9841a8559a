import threading
from collections import Counter

import pytest

from dirac_wms.db import tables
from tests.support.services import ANA, BOB, TRUE, World


@pytest.mark.parametrize(
    ("wish", "unfit", "fit"),
    [
        ("NumberOfProcessors = 4", {"cores": 3}, {"cores": 4}),
        ('Memory = "4GB"', {"memory_mb": 4095}, {"memory_mb": 4096}),
        ("Disk = 100", {"disk_mb": 99}, {"disk_mb": 100}),
        ("GPUs = 1", {}, {"gpus": 1}),
        ('Site = {"B", "C"}', {"site": "A"}, {"site": "B"}),
        ('BannedSites = "A"', {"site": "A"}, {"site": "B"}),
        ('CEName = "A/long"', {"name": "short"}, {"name": "long"}),
        ('Tags = {"CVMFS"}', {}, {"tags": ["cvmfs", "other"]}),
        ('Platform = "EL9"', {"platform": "EL7"}, {"platform": "el9"}),
        (
            "Requirements = other.Speed > Least; Least = 5",
            {"attributes": {"Speed": 5}},
            {"attributes": {"Speed": 6}},
        ),
        ("Requirements = other.GlueCEPolicyMaxWallClockTime > 60", {"seconds": 3600}, {"seconds": 7200}),
        ('Requirements = other.Site == "B"', {"attributes": {"site": "B"}}, {"site": "B"}),
    ],
)
def test_demand_and_the_match_maker_agree_on_what_fits(world, wish, unfit, fit):
    job = world.submit(f"{TRUE} {wish};")
    for options, expected in ((unfit, []), (fit, [job])):
        pilot = world.pilot(**options)
        pilot.sync(free=False)
        assert world.wms.pilots.demand(options.get("site", "A"), [pilot.shape]) == {
            pilot.shape.name: len(expected)
        }
        assert pilot.take() == expected


def test_a_job_needs_enough_time_left(world):
    job, pilot = world.submit(TRUE + "WallTime = 100;"), world.pilot()
    assert pilot.take(seconds_left=99) == []
    assert pilot.take(seconds_left=100) == [job]


def test_placement_can_be_ignored(database_url, tmp_path):
    world = World(database_url, tmp_path, ignore_placement=True)
    job = world.submit(TRUE + 'Site = "far"; Tags = "x"; Requirements = false;')
    assert world.pilot().take() == [job]


def test_slots_are_filled_by_cores_and_memory(world):
    world.submit(TRUE + "Parameters = 5; Memory = 3000;")
    small = world.submit(TRUE + "Parameters = 9;")
    taken = world.pilot(8, memory_mb=8000).take()
    assert Counter(job > small for job in taken) == {False: 2, True: 6}


def test_priority_orders_an_owners_jobs_and_age_breaks_ties(world):
    old, other_queue, urgent, young = (
        world.submit(TRUE + extra) for extra in ("", "Memory = 5;", "Priority = 9;", "")
    )
    assert world.pilot().run_all() == [urgent, old, other_queue, young]


def test_priority_does_not_reach_past_its_owner(world):
    world.submit(TRUE + "Parameters = 20; Priority = 10;")
    world.pilot(3).take()
    world.submit(TRUE + "Parameters = 20; Priority = 0;", caller=BOB)
    assert Counter(world.status(job)["Owner"] for job in world.pilot(5).take()) == {"bob": 4, "ana": 1}


def test_rank_decides_among_pilots_that_wait_at_once(world):
    pilots = [world.pilot(name=f"ce{speed}", attributes={"Speed": speed}) for speed in (1, 3, 2)]
    calls = [pilot.call() for pilot in pilots]
    world.wms.match_maker.sync(calls)
    assert world.wms.match_maker.would_get_jobs(calls) == []
    world.submit(TRUE + "Rank = other.Speed;")
    assert world.wms.match_maker.would_get_jobs(calls) == [calls[1]]
    assert [len(reply["jobs"]) for reply in world.wms.match_maker.sync(calls)] == [0, 1, 0]


def test_work_is_taken_ahead_only_while_jobs_prove_short(world):
    world.submit(TRUE + "Parameters = 100;")
    pilot = world.pilot()

    def finish_and_take(seconds):
        for job, _ in list(pilot.held):
            pilot.end(job, send=False, wall_seconds=seconds)
        return len(pilot.take())

    assert [finish_and_take(0.001) for _ in range(4)] == [1, 1, 1, 1]
    assert [finish_and_take(0.001) for _ in range(2)] == [5, 10]
    assert finish_and_take(30) == 1


def test_servers_that_share_a_database_never_give_a_job_twice(database_url, tmp_path):
    worlds = [World(database_url, tmp_path) for _ in range(3)]
    parent = worlds[0].submit(TRUE + "Parameters = 600;", caller=ANA, settle=False)
    ran = []

    def work(world):
        world.settle()
        ran.extend(world.pilot(7).run_all())

    threads = [threading.Thread(target=work, args=[world]) for world in worlds]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(ran) == list(range(parent + 1, parent + 601))
    assert worlds[0].state(parent) == "Outputready"
    assert len(worlds[0].rows(tables.attempts)) == 600
    worlds[0].check_books()
