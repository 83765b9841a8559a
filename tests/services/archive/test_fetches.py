"""Output stays until its owner has fetched it, and what stays counts against the quota."""

import msgspec
import pytest

from dirac_wms.core.errors import NotFound, NotPermitted, TooLarge
from dirac_wms.core.limits import MB
from dirac_wms.db.provenance import tables as archive
from dirac_wms.db.provenance.database import ProvenanceDb, upgrade
from dirac_wms.db.tables import archive_tables
from dirac_wms.services.archive import retention
from dirac_wms.services.control.service import Reschedule
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.sandboxes.largest_submissions import largest
from tests.services.archive.test_retention import finish, submit, usage
from tests.support.archive import DAY, Commits, Crash, archived_rows, delete, fetch, jump, stored_files
from tests.support.services import ANA, BOB, OPERATOR, TRUE, inline, select

MERGED = TRUE + "Parameters = 4; Merge = true; MergeFanIn = 2; MinSuccessFraction = 0.5;"


def run(world, failing=()):
    """Each job prints four bytes."""
    pilot, ran = world.pilot(), []
    while jobs := pilot.take():
        outcome = "failed" if len(ran) in failing else "succeeded"
        pilot.end(jobs[0], outcome, files={"stdout": inline(b"text")})
        ran += jobs
    return ran


def kept(world, ids):
    def has_log(job):
        try:
            return world.wms.outputs.log(ANA, job, "stdout")["data"] == b"text"
        except NotFound:
            return False

    return [job for job in ids if has_log(job)]


def shown(world, job):
    record = world.status(job)
    world.wms.job_monitor.fetches.describe(ANA, [record])
    return {name: value for name, value in record.items() if "Output" in name}


def mark(world, job, *kinds, attempt=1, caller=ANA):
    world.wms.job_monitor.fetches.note(caller, [{"JobID": job, "Attempt": attempt, "Kinds": list(kinds)}])


def test_output_waits_for_its_owner_and_goes_the_retention_time_after_the_last_fetch(world):
    job = submit(world, b"input")
    finish(world, job, b"result")
    fetch(world, job, caller=OPERATOR)
    jump(world, 400 * DAY)
    assert (stored_files(world), world.files(job)["stdout"], shown(world, job)) == ([b"result"], b"log", {})
    fetch(world, job)
    jump(world, 20 * DAY)
    fetch(world, job)
    assert shown(world, job) == {
        "OutputFetched": iso_time(world.now),
        "OutputExpires": iso_time(world.now + 30 * DAY),
    }
    jump(world, 30 * DAY - 1)
    assert stored_files(world) == [b"result"]
    jump(world, 1)
    assert (stored_files(world), usage(world), shown(world, job)) == ([], {}, {"OutputDeleted": True})
    assert world.rows(archive_tables.fetches) == []


def test_a_job_counts_as_fetched_once_every_file_with_content_has_been(world):
    job = world.submit()
    finish(world, job, b"result")
    mark(world, job, "stdout", "stderr")
    mark(world, job, "output", attempt=2)
    with pytest.raises(NotPermitted):
        mark(world, job, "output", caller=BOB)
    jump(world, 100 * DAY)
    assert (stored_files(world), shown(world, job)) == ([b"result"], {})
    mark(world, job, "output")
    jump(world, 30 * DAY)
    assert stored_files(world) == []


def test_fetching_an_attempt_says_nothing_of_the_next(world):
    job = world.submit()
    run(world, failing=[0])
    fetch(world, job)
    world.command(Reschedule, job)
    world.settle()
    run(world)
    assert shown(world, job) == {}
    jump(world, 100 * DAY)
    assert (kept(world, [job]), world.rows(archive_tables.fetches)) == ([job], [])


def test_fetched_output_stays_while_its_job_is_not_archived(world):
    job = world.submit(TRUE + f"Lifetime = {50 * DAY};")
    run(world)
    fetch(world, job)
    assert shown(world, job)["OutputExpires"] == iso_time(world.now + 50 * DAY)
    jump(world, 50 * DAY - 1)
    assert kept(world, [job]) == [job]
    jump(world, 1)
    assert kept(world, [job]) == []


def test_fetching_one_subjob_spares_its_siblings(world):
    parent = world.submit(TRUE + "Parameters = 3;")
    first, *others = ids = run(world)
    fetch(world, first)
    assert shown(world, parent) == {"SubjobOutputExpires": iso_time(world.now + 30 * DAY)}
    assert shown(world, others[0]) == {}
    jump(world, 100 * DAY)
    assert (kept(world, ids), usage(world)) == (others, {"ana": (2, 8)})
    items = world.wms.outputs.records(select(parent)).items
    assert [(bool(item["Files"]), "Deleted" in item) for item in items] == [(0, 1), (1, 0), (1, 0)]
    fetch(world, parent)
    jump(world, 30 * DAY)
    with pytest.raises(NotFound, match="no longer kept"):
        fetch(world, parent)


def test_a_merged_result_takes_its_parts_along_but_not_what_it_lacks(world, monkeypatch):
    monkeypatch.setattr(retention, "_CHUNK", 3)
    parent = world.submit(MERGED)
    ids = run(world, failing=[1])
    fetch(world, parent)
    assert shown(world, parent) == shown(world, ids[0]) == shown(world, ids[-1]) != {}
    assert shown(world, ids[1]) == {}
    jump(world, 10 * DAY)
    fetch(world, ids[2])
    jump(world, 20 * DAY)
    assert (kept(world, ids), shown(world, parent)) == (ids[1:3], {"OutputDeleted": True})
    jump(world, 10 * DAY)
    assert (kept(world, ids), usage(world)) == ([ids[1]], {"ana": (1, 4)})


@pytest.mark.parametrize("merge", ['MergeExecutable = "/sum";', 'MergeOutputSandbox = "std.out";'])
def test_a_result_that_may_lack_the_subjobs_files_leaves_them_kept(world, merge):
    parent = world.submit(MERGED + merge)
    ids = run(world)
    fetch(world, parent)
    subjobs = [job for job in ids if "IsMerge" not in world.status(job)]
    assert shown(world, subjobs[0]) == {} != shown(world, parent)
    jump(world, 100 * DAY)
    assert kept(world, ids) == subjobs


def test_a_result_that_was_merged_again_has_not_been_fetched(world):
    parent = world.submit(MERGED)
    ids = run(world, failing=[1])
    fetch(world, parent)
    world.command(Reschedule, ids[1])
    world.settle()
    run(world)
    assert shown(world, parent) == {}
    jump(world, 100 * DAY)
    assert kept(world, ids) == ids


@pytest.mark.parametrize("commits", range(1, 12))
def test_a_crash_while_output_expires_leaves_the_books_right(world, monkeypatch, commits):
    monkeypatch.setattr(retention, "_CHUNK", 4)
    parent = world.submit(MERGED)
    ids = run(world, failing=[1])
    fetch(world, parent)
    jump(world, 10 * DAY)
    left = iter(range(commits, 0, -1))

    def crash():
        if next(left, 0) == 1:
            raise Crash

    Commits(world, crash)
    world.now += 20 * DAY
    with pytest.raises(Crash):
        while world.wms.job_monitor.retention.run_once():
            pass
    world.settle()
    assert (kept(world, ids), usage(world)) == ([ids[1]], {"ana": (1, 4)})
    assert [tuple(row) for row in archived_rows(world, archive.kept_output)] == [(parent, "ana", 4)]


def test_small_files_that_are_kept_fill_the_quota_until_their_owner_deletes_them(world):
    assert world.wms.sandboxes.quotas(ANA)[0]["QuotaBytes"] == 100 * 1024 * MB
    world.settings = msgspec.structs.replace(world.settings, sandbox_quota_mb=1)
    world.restart()
    parent, pilot = world.submit(TRUE + 'Parameters = 40; JobName = "many";'), world.pilot(40)
    for job in pilot.take():
        pilot.end(job, files={"stdout": inline(bytes(30_000))}, send=False)
    pilot.sync(free=False)
    lone = submit(world, b"input")
    jump(world, 100 * DAY)
    with pytest.raises(TooLarge, match="quota --jobs"):
        world.submit()
    assert largest(world.wms.reader, ANA) == [
        {"JobID": parent, "JobName": "many", "Status": "Outputready", "Bytes": 1_200_000},
        {"JobID": lone, "JobName": "", "Status": "Waiting", "Bytes": 5},
    ]
    with pytest.raises(NotPermitted):
        largest(world.wms.reader, BOB, "ana")
    delete(world, parent, sandboxes=True)
    assert (usage(world), len(largest(world.wms.reader, ANA))) == ({"ana": (1, 5)}, 1)
    world.submit()


def test_the_migration_counts_what_was_archived_before_it(world, request):
    if world.wms.db.is_mysql:
        url = request.getfixturevalue("mariadb").new_database()
        world.archive = ProvenanceDb(url, clock=lambda: world.now)
        world.restart()
    world.submit(TRUE + "Parameters = 2;")
    purged = world.submit()
    run(world)
    finish(world, world.submit(), b"result")
    delete(world, purged, sandboxes=True)
    jump(world, 8 * DAY)
    counted = [archived_rows(world, table) for table in (archive.kept_output, archive.kept_usage)]
    assert ([row.size for row in counted[0]], [tuple(row) for row in counted[1]]) == (
        [8, 9],
        [("ana", 3, 11)],
    )

    def go_back(tx):
        for table in (archive.kept_output, archive.kept_usage, archive.expiries):
            table.drop(tx.connection)
        tx.connection.exec_driver_sql("UPDATE provenance_version SET version_num = '6'")

    world.archive.write(go_back)
    upgrade(world.archive)
    assert [archived_rows(world, table) for table in (archive.kept_output, archive.kept_usage)] == counted
