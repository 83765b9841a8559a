"""A family that is brought back is as it was, is counted once, and can be archived again."""

import contextlib
import itertools

import pytest

from dirac_wms.core.errors import Conflict, NotFound
from dirac_wms.db import tables
from dirac_wms.db.provenance.tables import kept_output
from dirac_wms.db.tables.archive_tables import departures
from dirac_wms.services.archive import unarchiving
from dirac_wms.services.control.service import Kill, Reschedule
from dirac_wms.services.monitoring import search_index
from dirac_wms.services.monitoring.search import Filters
from tests.services.archive.test_crashes import LONE, PARENT, answers, world
from tests.support.archive import DAY, Commits, Crash, archived_rows, delete, fetch, jump, live_ids
from tests.support.services import ANA, TRUE, inline, select

__all__ = ["world"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(unarchiving, "CHUNK", 2)


def used(world):
    total = world.wms.accounting.report(ANA, since="2020-01-01", until="2040-01-01")["Total"]
    return total["Jobs"], total["Attempts"], total["CPUSeconds"]


def as_seen(world):
    """All but the history, which tells of the return."""
    seen = answers(world.wms)
    return seen[:3] + seen[4:], used(world)


def test_at_every_commit_and_after_a_crash_there_each_job_is_whole_and_counted_once(world):
    before, rows = as_seen(world), world.rows(tables.files)
    assert before[1] == (6, 6, 300)
    commits = Commits(world, None)
    for fatal in itertools.count(1):
        delete(world, PARENT)
        world.settle()
        assert live_ids(world) == [LONE]
        seen = []

        def hook(seen=seen, fatal=fatal):
            seen.append(as_seen(world))
            if len(seen) == fatal:
                raise Crash

        commits.hook = hook
        with contextlib.suppress(Crash):
            world.wms.job_monitor.bring_back(PARENT)
        commits.hook = None
        world.restart()
        world.settle()
        assert [*seen, as_seen(world)] == [before] * (len(seen) + 1)
        assert (live_ids(world), world.rows(departures)) == (list(range(1, 8)), [])
        assert world.rows(tables.files) == rows
        assert "Archived" not in world.status(PARENT)
        world.check_books()
        if len(seen) < fatal:
            break
    assert fatal > 5


def test_what_runs_after_a_return_is_added_to_what_was_counted_and_archived_again(world):
    jump(world, 8 * DAY)
    assert live_ids(world) == []
    world.wms.job_monitor.bring_back(PARENT)
    assert [r["JobID"] for r in world.wms.monitoring.search(ANA, Filters(archived=True), 9)] == [LONE]
    assert world.command(Reschedule, PARENT) == {"changed": 1, "refused": []}
    world.settle()
    assert world.pilot().run_all() == [3, 6]
    assert used(world) == (6, 8, 400)
    jump(world, 6 * DAY)
    assert len(live_ids(world)) == 6
    jump(world, 2 * DAY)
    assert (live_ids(world), used(world)) == ([], (6, 8, 400))
    assert world.status(PARENT)["MinorStatus"] == "Merged"
    # One byte of output for each first attempt.
    assert [(row.job_id, row.size) for row in archived_rows(world, kept_output)] == [(PARENT, 5), (LONE, 1)]


def test_one_that_is_on_its_way_to_the_archive_comes_back_too(world):
    monitor = world.wms.job_monitor
    monitor.sealer.hurry([PARENT], False)
    monitor.sealer.seal([PARENT])
    monitor.bring_back(PARENT)
    world.settle()
    assert world.command(Reschedule, 3)["changed"] == 1


def test_a_search_finds_the_subjobs(world):
    delete(world, PARENT, LONE)
    marker = search_index.Marker(world.wms.db)
    marker.advance()
    marker.sweep()
    world.wms.job_monitor.bring_back(PARENT)
    found = world.wms.monitoring.search(ANA, Filters(PARENT, "Failed"), 9)
    assert [record["JobID"] for record in found] == [3]


def test_what_is_no_longer_kept_is_refused_by_name(world):
    delete(world, PARENT, LONE, sandboxes=True)
    with pytest.raises(Conflict, match="job 7 is archived, and its input in is no longer kept"):
        world.wms.job_monitor.bring_back(LONE)
    with pytest.raises(Conflict, match="the output of its subjobs is no longer kept"):
        world.wms.job_monitor.bring_back(PARENT)
    with pytest.raises(NotFound):
        world.wms.job_monitor.bring_back(2)
    assert live_ids(world) == []


def test_deleted_output_stays_deleted_until_its_job_runs_again(world):
    fetch(world, 3)
    jump(world, 400 * DAY)
    world.wms.job_monitor.bring_back(PARENT)
    with pytest.raises(NotFound, match="no longer kept"):
        world.wms.outputs.log(ANA, 3, "stdout")
    delete(world, PARENT)
    assert world.wms.outputs.records(select(PARENT), subjobs=True).items[1]["Deleted"]
    world.wms.job_monitor.bring_back(PARENT)
    world.command(Reschedule, 3)
    world.settle()
    pilot = world.pilot()
    pilot.end(*pilot.take(), files={"stdout": inline(b"new")})
    pilot.run_all()
    delete(world, PARENT)
    assert (live_ids(world), world.wms.outputs.log(ANA, 3, "stdout")["data"]) == ([], b"new")


def test_retention_that_is_under_way_takes_nothing_from_it(world, monkeypatch):
    delete(world, LONE)
    retention, due = world.wms.job_monitor.retention, world.wms.job_monitor.retention._due

    def overtaken():
        found = due()
        world.wms.job_monitor.bring_back(LONE)
        return found

    retention.hurry([LONE])
    monkeypatch.setattr(retention, "_due", overtaken)
    retention.run_once()
    assert [row.size for row in world.rows(tables.sandboxes)] == [len(b"input")]


def test_it_still_knows_an_archived_job_that_it_depends_on_and_claims_its_output(world):
    jdl = TRUE + 'OutputData = "o"; OutputPath = "/p";'
    job = world.submit(f"{jdl} DependsOn = {LONE}; Lifetime = 0;")
    pilot = world.pilot()
    pilot.take()
    world.wms.control.run(Kill(ANA), select(job))
    pilot.end(job, "stopped")
    jump(world, 8 * DAY)
    assert live_ids(world) == []
    world.wms.job_monitor.bring_back(job)
    world.settle()
    world.command(Reschedule, job)
    world.settle()
    assert world.state(job) == "Waiting"
    with pytest.raises(Conflict, match=f"job {job} will write it"):
        world.submit(jdl)
