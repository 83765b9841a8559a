import pytest

from dirac_wms.db import tables
from dirac_wms.services.optimizer import queue_quota
from tests.support.costly import listing
from tests.support.services import ANA, BOB, TRUE

DIFFERING = TRUE + 'Parameters = 30; ParameterStep = 1; Memory = "%s";'


@pytest.fixture(autouse=True)
def _small_quota(monkeypatch):
    monkeypatch.setattr(queue_quota, "MOST_FOR_CAMPAIGNS", 12)
    monkeypatch.setattr(queue_quota, "MOST_QUEUES", 14)


def occupied(world):
    return sum(queue.occupied for queue in world.rows(tables.queues))


def test_jobs_beyond_the_quota_say_why_they_wait_and_all_run_in_the_end(world):
    parent = world.submit(DIFFERING)
    assert occupied(world) == 12
    explanation = world.wms.why.job(ANA, parent + 30)
    assert (explanation["Settled"], explanation["Causes"][0]["Reason"]) == (True, queue_quota.CROWDED)
    pilot, ran = world.pilot(), []
    for _ in range(3):
        ran += pilot.run_all()
        world.pass_time(10, [pilot])
        assert occupied(world) <= 12
    assert ran == list(range(parent + 1, parent + 31))


def test_a_full_quota_leaves_room_for_others_and_for_the_owners_other_jobs(world):
    world.submit(DIFFERING)
    world.restart()
    own = [world.submit(f"{TRUE} Disk = {n};") for n in (1, 2, 3)]
    alike, other = world.submit(TRUE + "Memory = 1;"), world.submit(caller=BOB)
    assert [world.state(job) for job in (*own, alike, other)] == ["Waiting"] * 2 + ["Ready"] + ["Waiting"] * 2


def test_a_queue_with_long_needs_counts_as_many(world):
    sites = f"{TRUE} Site = {listing(f'site{n}' for n in range(6000))};"
    jobs = [world.submit(f"{sites} Disk = {n};") for n in (1, 2)]
    assert [world.state(job) for job in jobs] == ["Waiting", "Ready"]


def test_jobs_that_run_take_nothing_of_the_quota(world):
    world.submit(DIFFERING)
    pilot = world.pilot(30)
    for _ in range(3):
        pilot.take()
        world.pass_time(10, [pilot])
    assert len(pilot.held) == 30
