"""Whatever commit the server dies after, and whoever else is at work, each job is there whole and once."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from dirac_wms.core.errors import BadInput, MissingSandboxes, Unavailable
from dirac_wms.db import tables
from dirac_wms.db.counters import counter
from dirac_wms.db.tables.archive_tables import departures, holds
from dirac_wms.services.accounting import recording
from dirac_wms.services.archive import moving, retention
from dirac_wms.services.control.service import Kill, Modify, Reschedule
from dirac_wms.services.jobdb import reader
from dirac_wms.services.monitoring.search import Filters
from tests.support.archive import DAY, Commits, Crash, archived_rows, delete, fetch, live_ids, stored_files
from tests.support.services import ANA, TRUE, World, inline, select

CAMPAIGN = TRUE + 'Parameters = 4; JobGroup = "g"; Merge = true; MinSuccessFraction = 0.5;'
PARENT, LONE = 1, 7


@pytest.fixture(params=["sqlite", pytest.param("mariadb", marks=pytest.mark.server)])
def world(request, tmp_path, monkeypatch):
    """Both databases are of the same kind. A merged campaign with a gap and a lone job have ended."""
    urls = [f"sqlite:///{tmp_path}/{name}.db" for name in ("jobs", "old")]
    if request.param == "mariadb":
        urls = [request.getfixturevalue("mariadb").new_database() for _ in urls]
    made = World(urls[0], tmp_path, provenance_url=urls[1])
    monkeypatch.setattr(moving, "CHUNK", 3)
    monkeypatch.setattr(retention, "_CHUNK", 3)
    made.submit(CAMPAIGN)
    made.submit(TRUE + 'InputSandbox = "in"; JobName = "é🙂";', inputs={"in": made.sandbox(b"input")})
    pilot = made.pilot()
    while jobs := pilot.take():
        pilot.end(
            jobs[0], "failed" if jobs[0] == 3 else "succeeded", files={"stdout": inline(b"%d" % jobs[0])}
        )
    yield made
    made.check_books()
    made.database.close()
    made.archive.close()


def answers(wms):
    def plain(records):
        return [{name: value for name, value in r.items() if name != "Archived"} for r in records]

    monitoring, everything = wms.monitoring, select("1-99")
    return [
        plain(monitoring.records(everything).items),
        plain(monitoring.search(ANA, Filters(PARENT), 100)),
        monitoring.tally(select(LONE, group="g"))["counts"],
        monitoring.history(select(PARENT, LONE)),
        monitoring.parameters(everything),
        wms.outputs.records(select(PARENT, LONE)),
        wms.outputs.log(ANA, 2, "stdout"),
        wms.outputs.jdl(ANA, 2),
        wms.receipts.page(ANA, PARENT),
    ]


def spy_on_accounting(world, monkeypatch):
    """Returns a function that gives the job of each attempt that a report would count."""
    batches, record = {}, recording.record

    def spy(archive, batch, job_ids):
        record(archive, batch, job_ids)
        assert batches.setdefault(batch, list(job_ids)) == list(job_ids)

    def counted():
        cleared = world.database.read(lambda tx: counter(tx, "archived"))
        recorded = [job for batch, ids in batches.items() if batch <= cleared for job in ids]
        return sorted(recorded + live_ids(world))

    monkeypatch.setattr(recording, "record", spy)
    return counted


def run_monitor(world):
    while any([duty.run_once() for duty in world.wms.job_monitor.duties]):  # noqa: C419
        pass


def survive_crashes(world, check):
    """Lets the server die after its first commit, or after one more each time that it repeats itself."""

    def crash():
        check()
        if next(count) == allowed:
            raise Crash

    commits, allowed, crashes = Commits(world, crash), 0, 0
    while True:
        count = itertools.count()
        try:
            run_monitor(world)
            commits.hook = None
            return crashes
        except Crash:
            world.restart()
            allowed, crashes = (allowed + 1) % 4, crashes + 1


def test_a_crash_after_any_commit_loses_nothing_and_doubles_nothing(world, monkeypatch):
    before, counted = answers(world.wms), spy_on_accounting(world, monkeypatch)
    rows = {table: world.rows(table) for table in (tables.jobs, tables.history, tables.results, tables.files)}

    def check():
        assert answers(world.wms) == before
        assert counted() == list(range(1, 8))

    world.now += 7 * DAY
    assert survive_crashes(world, check) > 7
    assert live_ids(world) == world.rows(departures) == []
    assert {table: archived_rows(world, table) for table in rows} == rows
    assert world.wms.sandboxes.quotas(ANA)[0]["Bytes"] == len(b"input") + len(rows[tables.files])
    fetch(world, PARENT, LONE, 3)
    world.now += 30 * DAY
    assert survive_crashes(world, lambda: None) > 3
    world.now += 200
    run_monitor(world)
    assert stored_files(world) == world.rows(holds) == []
    assert {row.data for row in archived_rows(world, tables.files)} == {None}
    assert world.wms.sandboxes.quotas(ANA)[0]["Bytes"] == 0


@pytest.mark.parametrize("overtaken_at", range(1, 6))
def test_a_server_that_is_overtaken_by_another_does_no_harm(world, monkeypatch, overtaken_at):
    before, counted, count = answers(world.wms), spy_on_accounting(world, monkeypatch), itertools.count()
    other = world.wms.job_monitor

    def overtake():
        if next(count) == overtaken_at:
            while other.run_once():
                pass

    Commits(world, overtake)
    world.now += 7 * DAY
    run_monitor(world)
    assert (answers(world.wms), counted(), live_ids(world)) == (before, list(range(1, 8)), [])


def test_a_reader_sees_a_job_whole_although_it_leaves_during_the_read(world, monkeypatch):
    before, sealed = world.wms.monitoring.history(select(LONE)), reader.sealed

    def leave(tx, root_ids):
        monkeypatch.setattr(reader, "sealed", sealed)
        delete(world, LONE)
        return sealed(tx, root_ids)

    monkeypatch.setattr(reader, "sealed", leave)
    assert world.wms.monitoring.history(select(LONE)) == before
    assert LONE not in live_ids(world)


def test_a_job_that_is_rescheduled_while_it_is_being_sealed_stays(world, monkeypatch):
    read = world.archive.read

    def meanwhile(work):
        monkeypatch.setattr(world.archive, "read", read)
        assert world.command(Reschedule, 3)["changed"] == 1
        return read(work)

    world.wms.job_monitor.sealer.hurry([PARENT], purge=True)
    monkeypatch.setattr(world.archive, "read", meanwhile)
    world.settle()
    assert world.pilot().run_all() == [3, 6]
    assert live_ids(world) == list(range(1, 8))


@pytest.mark.parametrize("commits_first", [0, 1])
def test_a_reschedule_that_the_seal_overtakes_submits_a_copy(world, monkeypatch, commits_first):
    parent = world.submit(TRUE + "Parameters = 2;")
    world.command(Kill, parent)
    change, count, sealer = world.wms.db.change, itertools.count(), world.wms.job_monitor.sealer

    def overtaken(work):
        if next(count) == commits_first:
            sealer.hurry([parent], purge=False)
            sealer.seal([parent])
        return change(work)

    monkeypatch.setattr(world.wms.db, "change", overtaken)
    assert world.command(Reschedule, parent)["copies"] == [{"JobID": parent, "CopyID": parent + 3}]
    assert world.status(parent)["Subjobs"] == {"Killed": 2}


def test_a_chunk_is_bounded_by_its_bytes_too(world, monkeypatch):
    monkeypatch.setattr(moving, "_CHUNK_BYTES", 1)
    monitor = world.wms.job_monitor
    monitor.sealer.hurry([PARENT, LONE], purge=False)
    monitor.sealer.seal([PARENT, LONE])
    monitor.mover.copy()
    assert [job.id for job in archived_rows(world, tables.jobs)] == [LONE]


def test_what_modify_sets_is_bounded_and_counts_towards_a_chunk(world, monkeypatch):
    """A row too large for a packet would be first in every chunk, and so stop all archiving."""
    monkeypatch.setattr(moving, "_CHUNK_BYTES", 8_000)
    jobs, padded = [world.submit(TRUE) for _ in range(2)], "3" + " " * 10_000
    world.command(Modify, *jobs, changes={"Priority": padded})
    with pytest.raises(BadInput, match="16 kB in all"):
        world.command(Modify, *jobs, changes={"Memory": padded})
    world.command(Kill, *jobs)
    monitor = world.wms.job_monitor
    monitor.sealer.hurry(jobs, purge=False)
    monitor.sealer.seal(jobs)
    monitor.mover.copy()
    (copied,) = archived_rows(world, tables.jobs)
    assert msgspec.json.decode(copied.changes) == {"Priority": padded}


def test_two_servers_archive_while_users_submit_reschedule_and_read(world, monkeypatch):
    """Every job is due at once, and all share one input, whose last holder keeps changing."""
    world.settings = msgspec.structs.replace(
        world.settings, archive_after_seconds=0, sandbox_retention_seconds=0
    )
    counted, servers, over = spy_on_accounting(world, monkeypatch), [], threading.Event()
    for _ in range(2):
        world.restart()
        servers.append(world.wms)

    def monitor(wms):
        while not over.is_set():
            if not any([duty.run_once() for duty in wms.job_monitor.duties]):  # noqa: C419
                over.wait(0.01)

    def submit():
        while True:
            with contextlib.suppress(MissingSandboxes, Unavailable):
                inputs = {"in": world.sandbox(b"shared")}
                return world.submit(TRUE + 'InputSandbox = "in";', settle=False, inputs=inputs)

    with ThreadPoolExecutor(2) as pool:
        monitors = [pool.submit(monitor, wms) for wms in servers]
        try:
            for _ in range(10):
                job = submit()
                assert b"shared" in stored_files(world)
                world.command(Kill, job)
                outcome = world.command(Reschedule, job)
                assert outcome["changed"] + len(outcome["refused"]) == 1
                assert world.states(job)[:2] == ["Ready", "Killed"]
                world.command(Kill, job, *(copy["CopyID"] for copy in outcome.get("copies", ())))
        finally:
            over.set()
        for finished in monitors:
            finished.result()
    run_monitor(world)
    assert counted() == list(range(1, world.wms.counters()["job"] + 1))
    assert live_ids(world) == stored_files(world) == []
