"""Feeds two real servers random events, with crashes around commits and messages lost, repeated and late.

The promises are checked after every step. Then the faults stop, and every job must end and be archived.
DIRAC_WMS_SIMULATION_SEEDS=100-199 runs other stories.
"""

import contextlib
import itertools
import os

import pytest

from dirac_wms.core.errors import Conflict
from dirac_wms.core.states import FINAL
from dirac_wms.db import tables
from dirac_wms.services.archive import unarchiving
from dirac_wms.services.control import service as control
from dirac_wms.services.control.service import Release
from dirac_wms.services.optimizer import splitter
from dirac_wms.services.redo import mend_passes
from tests.support.services import LEASE, OPERATOR, World
from tests.support.simulation.promises import Auditor
from tests.support.simulation.story import SETTINGS, Story

FIRST, _, LAST = os.environ.get("DIRAC_WMS_SIMULATION_SEEDS", "1").partition("-")
FEWEST_STEPS, MOST_STEPS = 100, 1500
# A story goes on until it has met all of these, so that a change in its luck can't empty the test.
EVENTS = {
    *("Suspended", "archived", "closed", "checkpoint", "expired", "fenced", "merged"),
    *("mended", "returned from the archive"),
    *("outgrown", "preempted", "quarantined", "why limit", "overtaken"),
}
CRASH_SITES = {
    "receiver/service",
    "optimizer/splitter",
    "optimizer/optimizer",
    "matchmaker/service",
    "control/service",
    "pilots/leases",
    "optimizer/queue_assignment",
    "archive/sealing",
    "archive/moving",
    "sandboxes/sandboxes",
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that a crash can fall in the middle of splitting or of a bulk command."""
    monkeypatch.setattr(splitter, "CHUNK", 2)
    monkeypatch.setattr(control, "CHUNK", 2)
    monkeypatch.setattr(mend_passes, "CHUNK", 2)
    monkeypatch.setattr(unarchiving, "CHUNK", 2)


def run_dry(story):
    """Until no pilot gets anything more to do."""
    world = story.world
    for _ in range(100):
        before = world.wms.counters()["history"]
        world.now += LEASE / 4
        for pilot in story.pilots:
            for attempt in story.unended(pilot):
                story.end(pilot, attempt, "succeeded")
            story.sync(pilot)
        for _ in range(3):
            story.do_duties()
        if world.wms.counters()["history"] == before and not any(pilot.held for pilot in story.pilots):
            return
    raise AssertionError("the jobs never come to rest")


def finish(story, auditor):
    world = story.world
    for request in story.requests:
        story.send(*request)
    for name, caller in story.files:
        with contextlib.suppress(Conflict):
            world.put(name, caller=caller)
    story.stream.close_all()
    run_dry(story)
    auditor.check()
    for job in world.rows(tables.jobs):
        if job.state not in FINAL:
            kinds = {cause["Kind"] for cause in world.wms.why.job(OPERATOR, job.id)["Causes"]}
            assert kinds & {"hold", "dependency"}, f"promise 7: job {job.id} is stuck, for {kinds}"
    world.command(Release, "1-10000", caller=OPERATOR)
    run_dry(story)
    auditor.check()
    assert [job for job in world.rows(tables.jobs) if job.state not in FINAL] == []
    for _ in range(3):
        world.now += 10 * LEASE
        run_dry(story)
    auditor.check()
    assert world.rows(tables.jobs) == []


@pytest.fixture
def story(database_url, tmp_path, request, seed):
    beside = {}
    if not database_url.startswith("sqlite"):
        beside["provenance_url"] = request.getfixturevalue("mariadb").new_database()
    world = World(database_url, tmp_path, **beside, **SETTINGS)
    story = Story(world, seed)
    yield story
    print("The story's end:", *story.trace[-40:], sep="\n")
    world.database.close()
    world.archive.close()


@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", range(int(FIRST), int(LAST or FIRST) + 1))
def test_the_promises_hold_at_every_step_and_every_job_ends(story):
    auditor = Auditor(story)
    for steps in itertools.count():
        unmet = (EVENTS - auditor.seen) | (CRASH_SITES - story.saboteur.crash_sites())
        if steps >= FEWEST_STEPS and not unmet:
            break
        assert steps < MOST_STEPS, f"the story never came to {unmet}"
        story.step(unmet)
        auditor.check()
    print(f"{steps} steps, with {story.saboteur.tally.total()} faults around commits")
    finish(story, auditor)
