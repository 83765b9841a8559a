"""Fair share holds over a minute, by the payloads' own times, whatever their lengths."""

import pytest

from dirac_wms.db import tables
from tests.support.services import World
from tests.support.sharing import member
from tests.support.short_jobs import Pool

ANA, BOB, CY = (member(name, "users") for name in ("ana", "bob", "cy"))
HALVES = pytest.approx({"ana": 50, "bob": 50}, abs=5)


@pytest.fixture
def make_world(tmp_path):
    """Each call gives another server on the same database."""
    made = []

    def make(**settings):
        made.append(World(f"sqlite:///{tmp_path}/jobs.db", tmp_path, lease_seconds=10**6, **settings))
        return made[-1]

    yield make
    for world in made:
        world.database.close()


@pytest.mark.parametrize(
    ("pilots", "short", "long"),
    [([8], 0.2, 2), ([2], 0.1, 5), ([1, 1], 1, 20), ([32, 16, 16], 7, 20)],
    ids=str,
)
def test_equal_weights_get_half_each(make_world, pilots, short, long):
    pool = Pool(make_world(), pilots)
    for caller, seconds in ((ANA, short), (BOB, long)):
        pool.submit(caller, seconds, jobs=int(45 * sum(pilots) / seconds) + sum(pilots))
    pool.run(60)
    assert pool.percentages() == HALVES
    assert pool.busy_cores > 0.95 * sum(pilots)


def test_weights_that_are_no_whole_slots_hold_beside_a_queue_that_fits_nowhere(make_world):
    pool = Pool(world := make_world(), [2])
    world.wms.shares.set_weight("", "bob", 3)
    pool.submit(ANA, 0.2, jobs=300)
    pool.submit(BOB, 2, jobs=80)
    world.submit('Executable = "/bin/true"; GPUs = 1;', CY)
    pool.run(60)
    assert pool.percentages() == pytest.approx({"ana": 25, "bob": 75}, abs=5)


def test_groups_share_first_and_wide_jobs_count_by_their_cores(make_world):
    pool = Pool(make_world(), [8])
    pool.submit(member("ana", "atlas"), 3, jobs=80, cores=2)
    pool.submit(member("bob", "lhcb"), 0.8, jobs=300)
    pool.submit(member("cy", "lhcb"), lambda chance: chance.choice([1, 1, 9]), jobs=100)
    pool.run(60)
    assert pool.percentages() == pytest.approx({"ana": 50, "bob": 25, "cy": 25}, abs=5)


def test_short_jobs_take_turns_in_the_slots_that_very_long_ones_leave(make_world):
    pool = Pool(make_world(), [5])
    for caller, seconds in ((CY, 3600), (ANA, 1), (BOB, 4)):
        pool.submit(caller, seconds, jobs=200)
    pool.run(60)
    assert pool.percentages() == pytest.approx({"ana": 30, "bob": 30, "cy": 40}, abs=3)


def newcomer_after_a_day(world):
    pool = Pool(world, [4])
    pool.submit(ANA, 24 * 3600, jobs=4)
    pool.run(1.03 * 24 * 3600)
    pool.submit(ANA, 2, jobs=200)
    pool.submit(BOB, 1, jobs=300)
    pool.run(60)
    assert pool.runs[4][0] == "bob"
    return pool.percentages()


def test_a_newcomer_goes_first_but_shuts_nobody_out(make_world):
    assert newcomer_after_a_day(make_world()) == HALVES


def test_a_site_can_let_a_newcomer_catch_up(make_world):
    assert newcomer_after_a_day(make_world(share_catch_up_seconds=86400))["bob"] == 100


def test_time_under_a_limit_is_not_owed_for_ever(make_world):
    pool = Pool(world := make_world(), [4])
    world.wms.shares.set_limit(owner="bob", max_jobs=1)
    pool.submit(ANA, 2, jobs=500)
    pool.submit(BOB, 2, jobs=300)
    pool.run(60)
    world.wms.shares.set_limit(owner="bob", max_jobs="none")
    pool.run(60)
    assert pool.percentages() == HALVES


def test_servers_agree_although_one_has_seen_no_job_end(make_world):
    world, other = make_world(), make_world()
    other.database._clock = lambda: world.now
    pool = Pool(world, [1, 3], servers=[world.wms, other.wms])
    pool.submit(ANA, 0.2, jobs=900)
    pool.submit(BOB, 5, jobs=50)
    pool.run(60)
    assert pool.percentages() == HALVES


def test_a_job_is_charged_by_its_pilots_clock_when_its_start_was_reported_late(make_world):
    world = make_world()
    job, pilot = world.submit(), world.pilot()
    pilot.take()
    pilot.start(job)
    world.now += 0.24
    pilot.end(job, wall_seconds=0.3)
    assert world.wms.overview.shares(ANA)[0]["CoreHours"] * 3600 == pytest.approx(0.3, abs=0.005)


def test_slots_won_by_long_jobs_behind_very_short_ones_are_paid_back(make_world):
    pool = Pool(make_world(), [4])
    pool.submit(ANA, 0.05, jobs=100)
    pool.submit(ANA, 20, jobs=100)
    pool.submit(BOB, 1, jobs=300)
    pool.run(60)
    assert pool.percentages() == HALVES


@pytest.mark.parametrize(("cores", "passes"), [(1, True), (2, False)])
def test_a_newcomers_job_passes_the_work_that_a_pilot_has_taken_ahead_if_one_core_will_do(
    make_world, cores, passes
):
    pool = Pool(make_world(), [2])
    pool.submit(ANA, 0.02, jobs=400)
    pool.run(1.5)
    started = len(pool.runs)
    pool.submit(BOB, 1, jobs=1, cores=cores)
    pool.run(1.5)
    assert ([owner for owner, *_ in pool.runs[started:]].index("bob") < 15) is passes
    assert not any(job.interruptions for job in pool.world.rows(tables.jobs))
