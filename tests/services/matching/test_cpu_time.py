"""CPUTime steers a job, and the Match Maker, `why` and demand agree that it never strands one."""

import pytest

from dirac_wms.services.matching.cpu_time import PATIENCE_SECONDS
from tests.services.scheduling.test_demand import demand
from tests.support.services import ANA, OPERATOR, TRUE, open_ce

pytestmark = pytest.mark.same_sql

HOUR, DAY = 3600, 86400


def take(pilot, seconds_left):
    return pilot.take(seconds_left=seconds_left)


def eligible(world, job):
    (cause,) = world.wms.why.job(ANA, job)["Causes"]
    return sorted(site["Site"] for site in cause["Sites"] if site["Eligible"])


def keep_calling(world, seconds, **pilots):
    for _ in range(seconds // 50):
        for site, pilot in pilots.items():
            world.wms.pilots.register_ces(OPERATOR, site, [pilot.shape])
            pilot.sync(free=False)
        world.now += 50
        world.wms.lease_keeper.run_once()
        world.wms.queue_assigner.follow_rules()


@pytest.mark.parametrize("life", [HOUR, DAY - 120, DAY])
@pytest.mark.parametrize("hint", ["CPUTime", "ElapsedTimeLimit"])
def test_a_job_runs_where_no_pilot_could_have_the_time(world, life, hint):
    pilot = world.pilot(seconds=life)
    job = world.submit(TRUE + f"{hint} = {DAY};")
    assert (eligible(world, job), take(pilot, life / 3)) == (["A"], [job])


def test_pilots_are_sent_where_the_job_will_go(world):
    short, long = open_ce("ce", seconds=HOUR), open_ce("ce", seconds=DAY)
    world.submit(TRUE + f"CPUTime = {DAY};")
    assert (demand(world, "A", short), demand(world, "B", long)) == (1, 1)
    world.settle()
    assert (demand(world, "A", short), demand(world, "B", long)) == (0, 1)


def test_a_job_runs_on_a_pilot_that_was_given_less_than_its_ce_says(world):
    pilot = world.pilot(node={"attributes": {"GLIDEIN_Max_Walltime": 600}})
    job = world.submit(TRUE + "CPUTime = 5000;")
    assert take(pilot, 500) == [job]


def test_a_job_prefers_a_pilot_that_is_young_enough(world):
    old, young = world.pilot(seconds=DAY), world.pilot(seconds=DAY)
    job = world.submit(TRUE + f"CPUTime = {10 * HOUR};")
    assert (take(old, 9 * HOUR), take(young, 11 * HOUR)) == ([], [job])


def test_a_job_prefers_a_ce_that_has_the_time_if_it_may_run_there(world):
    short, long = world.pilot(seconds=HOUR), world.pilot(site="B", seconds=DAY)
    job = world.submit(TRUE + f"CPUTime = {DAY};")
    bound = world.submit(TRUE + f'CPUTime = {DAY}; BannedSites = "B";')
    assert (eligible(world, job), eligible(world, bound)) == (["B"], ["A"])
    assert (take(short, HOUR), take(long, DAY - 200)) == ([bound], [job])


def test_a_ce_has_the_time_that_its_pilots_find(world):
    allocation = world.pilot(node={"attributes": {"GLIDEIN_Max_Walltime": 600}})
    batch = world.pilot(site="B", seconds=DAY)
    take(allocation, 590)
    job = world.submit(TRUE + "CPUTime = 5000;")
    assert (eligible(world, job), take(allocation, 590), take(batch, DAY)) == (["B"], [], [job])


@pytest.mark.parametrize("is_working", [False, True])
def test_a_job_gives_up_on_a_longer_ce_that_starts_none_of_its_like(world, is_working):
    short, long = world.pilot(seconds=HOUR), world.pilot(site="B", seconds=DAY)
    world.submit(TRUE + f"CPUTime = {10 * HOUR}; Parameters = 3;")
    if is_working:
        long.start(*take(long, DAY))
    keep_calling(world, PATIENCE_SECONDS - 100, A=short, B=long)
    assert take(short, HOUR) == []
    keep_calling(world, 300, A=short, B=long)
    assert bool(take(short, HOUR)) != is_working


@pytest.mark.parametrize(
    "asked", ["WallTime = 7200;", "Splittable = true; NbEvents = 1; CPUPerEvent = 7200;"]
)
def test_a_limit_and_a_computed_time_are_no_hints(world, asked):
    pilot = world.pilot(seconds=HOUR)
    job = world.submit(TRUE + asked)
    assert (take(pilot, HOUR), world.wms.why.job(ANA, job)["Causes"][0]["Kind"]) == ([], "time")
