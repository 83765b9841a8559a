"""When jobs are archived, and what can be done with them afterwards."""

import pytest
import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, Conflict, NotFound, NotPermitted, StaleAttempt, Unavailable
from dirac_wms.db import tables
from dirac_wms.db.provenance.tables import MIRRORED
from dirac_wms.db.tables.all_tables import metadata
from dirac_wms.services.archive import moving
from dirac_wms.services.control.service import Kill, Modify, Reschedule
from dirac_wms.services.monitoring.search import Filters
from tests.support.archive import DAY, archived_rows, delete, jump, live_ids
from tests.support.services import ANA, BOB, LEASE, OPERATOR, TRUE, World, inline, select


def search(world, parent=0, archived=False, caller=ANA):
    found = world.wms.monitoring.search(caller, Filters(parent, archived=archived), 100)
    return [job["JobID"] for job in found]


def test_every_table_with_a_job_id_is_provided_for():
    cleans_itself = {
        "cutoffs",
        "marks",
        "fetches",
        *("producers", "output_claims", "output_covers", "input_pins", "redo_jobs", "outdated_jobs"),
        *("requests", "catalogue", "loose_files", "strikes", "endings", "departures", "holds"),
        *("log_windows", "log_chunks", "check_ins", "credentials", "notices"),
        *("intakes", "intake_files", "extensions"),
    }
    moved = {key.table.name for key in [*moving.COPIED, *moving.DROPPED]}
    assert {name for name, table in metadata.tables.items() if "job_id" in table.c} - cleans_itself <= moved
    assert {key.table.name for key in moving.COPIED} == {t.name for t in MIRRORED} - {"counters", "pilots"}


def test_a_job_goes_after_its_lifetime_or_the_servers_counted_from_its_last_end(world):
    usual, brief, redone = world.submit(), world.submit(TRUE + "Lifetime = 60;"), world.submit()
    long = world.submit(TRUE + f"Lifetime = {20 * DAY};")
    pilot = world.pilot()
    pilot.run_all(lambda job: "failed" if job["job"] == redone else "succeeded")
    jump(world, 59)
    assert live_ids(world) == [usual, brief, redone, long]
    jump(world, 1)
    assert live_ids(world) == [usual, redone, long]
    world.command(Reschedule, redone)
    jump(world, 7 * DAY)
    assert live_ids(world) == [redone, long]
    pilot.run_all()
    jump(world, 7 * DAY - 1)
    assert search(world) == [long, redone]
    jump(world, 7 * DAY)
    assert (search(world), search(world, archived=True)) == ([], [long, redone, brief, usual])
    assert search(world, archived=True, caller=BOB) == []
    left = {name for name, t in metadata.tables.items() if "job_id" in t.c and world.rows(t)}
    assert left <= {"strikes"}
    secrets = [a.secret for a in archived_rows(world, tables.attempts)]
    assert secrets + [p.sha256 for p in archived_rows(world, tables.pilots)] == [""] * 6


def test_delete_takes_only_whole_families_that_have_ended(world):
    parent = world.submit(TRUE + 'Parameters = 2; JobGroup = "g";')
    world.pilot().run_all()
    waiting = world.submit(TRUE + 'JobGroup = "g";')
    with pytest.raises(NotPermitted):
        delete(world, parent, caller=BOB)
    assert "goes with its parent" in delete(world, parent + 1)["refused"][0]["Reason"]
    outcome = delete(world, "1-100")
    assert (outcome["changed"], [r["JobID"] for r in outcome["refused"]]) == (1, [waiting])
    assert live_ids(world) == [waiting]
    assert delete(world, parent) == {"changed": 0, "refused": [], "postponed": []}
    assert search(world, parent) == [parent + 2, parent + 1]
    tally = world.wms.monitoring.tally(select(group="g"))
    assert (tally["final"], tally["counts"]) == (False, {"Outputready": 2, "Waiting": 1})
    assert (world.status(parent)["Archived"], "Archived" in world.status(waiting)) == (True, False)
    for ask in (
        lambda: world.wms.monitoring.status(BOB, parent),
        lambda: world.wms.monitoring.history(select(parent + 1, caller=BOB)),
        lambda: world.wms.outputs.open(BOB, parent + 1, "stdout"),
        lambda: world.wms.monitoring.records(select("1-3", caller=BOB)),
        lambda: world.command(Reschedule, parent, caller=BOB),
        lambda: world.submit(TRUE + f"DependsOn = {parent};", BOB),
    ):
        with pytest.raises((NotPermitted, NotFound), match=r"another user|no job of yours"):
            ask()
    refused = world.command(Modify, parent, changes={"Priority": "2"})["refused"]
    assert refused == [{"JobID": parent, "Reason": "it is archived, so it can't be modified"}]


def test_a_repeated_request_gives_the_archived_job(world):
    job = world.submit(request_id="r")
    world.command(Kill, job)
    delete(world, job)
    assert (world.submit(request_id="r"), live_ids(world)) == (job, [])
    with pytest.raises(Conflict):
        world.submit(TRUE + "Priority = 3;", request_id="r")
    assert world.submit() == job + 1


def test_a_needed_job_stays_and_an_archived_one_can_be_depended_on(world):
    parent, bad = world.submit(TRUE + "Parameters = 2;"), world.submit()
    pilot = world.pilot()
    pilot.run_all(lambda job: "failed" if job["job"] == bad else "succeeded")
    needy = world.submit(TRUE + f"DependsOn = {parent + 1};", hold=True)
    (note,) = delete(world, parent, bad)["postponed"]
    assert note == {"JobID": parent, "Reason": f"job {needy} depends on it, and has not ended"}
    jump(world, 30 * DAY)
    assert live_ids(world) == [parent, parent + 1, parent + 2, needy]
    world.command(Kill, needy)
    jump(world, 300)
    assert live_ids(world) == [needy]
    world.command(Reschedule, needy)
    later = world.submit(TRUE + f"DependsOn = {{{parent}, {needy}}}; Parameters = 1;")
    doomed = world.submit(TRUE + f"DependsOn = {bad};")
    assert world.status(doomed)["MinorStatus"] == f"It depends on job {bad}, which failed"
    assert pilot.run_all() == [needy, later + 1]
    with pytest.raises(NotFound, match="no job 99"):
        world.submit(TRUE + "DependsOn = 99;")


def test_a_stale_attempts_usage_is_awaited_and_kept_once(world):
    job, pilot = world.submit(), world.pilot()
    pilot.take()
    pilot.start(job)
    claim = pilot.claim(job)
    world.pass_time(2 * LEASE)
    world.pilot().run_all()
    assert "attempt 1 of job 1 may still report" in delete(world, job)["postponed"][0]["Reason"]
    jump(world, DAY)
    pilot.end(job, files={"stdout": inline(b"late")})
    jump(world, 300)
    assert live_ids(world) == []
    assert [(row.number, row.cpu_seconds) for row in archived_rows(world, tables.results)] == [
        (1, 50),
        (2, 50),
    ]
    with pytest.raises(StaleAttempt):
        world.wms.transfers.check_upload(claim, "stdout")


def test_a_report_that_never_comes_is_not_awaited_for_ever(world):
    unstarted, silent = world.submit(), world.submit()
    calling, frozen = world.pilot(), world.pilot()
    assert (calling.take(), frozen.take()) == ([unstarted], [silent])
    world.command(Kill, unstarted, silent)
    assert len(delete(world, unstarted, silent)["postponed"]) == 2
    world.pass_time(2 * LEASE, [calling])
    assert live_ids(world) == [silent]
    jump(world, 7 * DAY)
    assert live_ids(world) == []


def test_a_sealed_job_changes_no_more_and_reschedule_submits_a_copy(world):
    first = world.submit(TRUE + 'JobGroup = "g";')
    second = world.submit(TRUE + f'DependsOn = {first}; Parameters = 2; JobGroup = "h";')
    third = world.submit(TRUE + f"DependsOn = {first};")
    world.command(Modify, first, changes={"Priority": "7"})
    world.settle()
    pilot, sealer = world.pilot(), world.wms.job_monitor.sealer
    pilot.run_all(lambda job: "failed")
    sealer.hurry([second, third], purge=False)
    assert sealer.seal([second, third]) == {}
    world.command(Reschedule, first)
    assert world.command(Modify, third, changes={"Priority": "2"})["changed"] == 0
    assert (world.state(second), world.states(third)[-1]) == ("Failed", "Failed")
    world.settle()
    assert pilot.run_all(lambda job: "failed") == [first]
    delete(world, first)
    by_group = [world.wms.control.run(Reschedule(OPERATOR), select(group="g")) for _ in range(2)]
    (copy,) = live_ids(world)
    assert by_group[0] == {"changed": 1, "refused": [], "copies": [{"JobID": first, "CopyID": copy}]}
    world.settle()
    assert [(q["Owner"], q["Needs"]["priority"]) for q in world.wms.overview.queues(OPERATOR)] == [("ana", 7)]
    assert (pilot.run_all(), world.state(first)) == ([copy], "Failed")


def test_only_named_successes_are_copied_and_subjobs_only_with_their_parent(world):
    parent, pilot = world.submit(TRUE + "Parameters = 2;"), world.pilot()
    pilot.run_all()
    delete(world, parent)
    assert world.command(Reschedule, "1-3") == {"changed": 0, "refused": []}
    assert "only its parent" in world.command(Reschedule, parent + 1)["refused"][0]["Reason"]
    assert world.command(Reschedule, parent)["copies"] == [{"JobID": parent, "CopyID": 4}]
    world.settle()
    assert pilot.run_all() == [5, 6]


@pytest.mark.server
def test_jobs_run_while_the_provenance_db_is_down_and_archiving_catches_up(mariadb, tmp_path):
    url = mariadb.new_database()
    mariadb.kill()
    try:
        world = World(f"sqlite:///{tmp_path}/jobs.db", tmp_path, provenance_url=url)
        job = world.submit(TRUE + 'Parameters = 2; JobGroup = "g";')
        world.pilot().run_all()
        assert "Provenance DB is not available" in delete(world, job)["postponed"][0]["Reason"]
        assert world.wms.monitoring.tally(select("1-9", group="g"))["counts"] == {"Outputready": 2}
        assert "Archived" not in world.status(job)
    finally:
        mariadb.start()
    world.settle()
    assert (live_ids(world), world.status(job)["Subjobs"]) == ([], {"Outputready": 2})


def test_live_jobs_are_served_without_the_provenance_db(world, monkeypatch):
    def refuse(work):
        raise Unavailable("down")

    live = world.submit(TRUE + 'Parameters = 2; JobGroup = "new";')
    old = world.submit(TRUE + 'JobGroup = "old";')
    world.command(Kill, old)
    delete(world, old)
    monkeypatch.setattr(world.archive, "read", refuse)
    assert len(world.wms.monitoring.history(select(live, "1-3", group="new")).items) > 3
    with pytest.raises(NotFound):
        world.status(99)
    with pytest.raises(Unavailable):
        world.wms.monitoring.records(select("1-9"))
    assert world.command(Kill, "1-9")["changed"] == 2


def test_another_job_dbs_archive_is_not_overwritten(world, tmp_path):
    (tmp_path / "new").mkdir()
    world.command(Kill, world.submit())
    delete(world, 1)
    other = World(
        f"sqlite:///{tmp_path}/new/jobs.db", tmp_path / "new", provenance_url=str(world.archive.url)
    )
    other.now += 1
    other.command(Kill, other.submit(caller=BOB), caller=BOB)
    assert "another job with the id 1" in delete(other, 1, caller=BOB)["postponed"][0]["Reason"]
    assert world.status(1)["Owner"] == "ana"


def test_finding_what_is_due_scans_no_table(tmp_path):
    world, plans = World(f"sqlite:///{tmp_path}/jobs.db", tmp_path), []
    parent = world.submit(TRUE + "Parameters = 3; MaxWaitTime = 5;")
    world.now += 8 * DAY

    def explain(connection, cursor, statement, parameters, context, many):
        if not many and statement.startswith(("SELECT", "DELETE", "UPDATE")):
            plans.extend(
                row[3] for row in cursor.connection.execute(f"EXPLAIN QUERY PLAN {statement}", parameters)
            )

    sa.event.listen(world.database.engine, "before_cursor_execute", explain)
    for _ in range(3):
        while any([duty.run_once() for duty in world.wms.job_monitor.duties]):  # noqa: C419
            world.now += 8 * DAY
    assert world.status(parent)["Archived"]
    scanned = {plan.split()[1] for plan in plans if plan.startswith("SCAN")}
    assert scanned & metadata.tables.keys() == {"departures", "sandbox_usage"}  # a row for each owner
    assert not [plan for plan in plans if "jobs_by_parent" in plan or "jobs_by_owner" in plan]


def test_jobs_expire_unless_they_have_started(world):
    limit = TRUE + "MaxWaitTime = 50;"
    campaign = world.submit(limit + "Parameters = 4;")
    pilot = world.pilot(cores=3)
    running, lost, queued = pilot.take()
    pilot.start(running)
    pilot.start(lost)
    pilot.end(lost, "lost")
    held = world.submit(TRUE + f"MaxWaitTime = 900; ExpiryTime = {int(world.now) + 50};", hold=True)
    blocked = world.submit(limit + f"Parameters = 2; DependsOn = {campaign};")
    patient = world.submit()
    world.pass_time(49, [pilot])
    assert "Failed" not in {job.state for job in world.rows(tables.jobs)}
    world.pass_time(1, [pilot])
    failed = {job.id: job.minor_status for job in world.rows(tables.jobs) if job.state == "Failed"}
    assert failed.keys() == {queued, campaign + 4, held, blocked}
    assert failed[held] == "Expired: it had not started when its ExpiryTime ran out"
    assert failed[blocked] == failed[queued] == "Expired: it had not started when its MaxWaitTime ran out"
    assert (pilot.sync(free=False)["stop"], world.state(patient)) == ([(queued, 1)], "Waiting")
    world.command(Reschedule, held)
    world.pass_time(100, [pilot])
    assert world.state(held) == "Waiting"
    with pytest.raises(BadInput, match=r"ExpiryTime is 2001-09-09.*has passed"):
        world.submit(TRUE + "ExpiryTime = 1000000000;")


def test_a_campaign_that_expires_while_it_is_split_ends_and_its_merge_with_it(world):
    jdl = TRUE + 'MaxWaitTime = 5; Parameters = 900; MergeExecutable = "/bin/cat";'
    parent = world.submit(jdl, settle=False)
    jump(world, 5)
    status = world.status(parent)
    assert (status["Status"], status["Subjobs"], status["Failures"][0]["Count"]) == (
        "Failed",
        {"Failed": 901},
        900,
    )


def test_the_json_log_has_every_change_of_a_job_that_is_archived_at_once(tmp_path, caplog):
    world = World(f"sqlite:///{tmp_path}/jobs.db", tmp_path, log_format="json")
    job = world.submit(settle=False)
    world.command(Kill, job)
    with caplog.at_level("INFO", "dirac_wms.services.job_log"):
        delete(world, job)
        world.settle()
    assert [record.state for record in caplog.records if hasattr(record, "state")] == ["Ready", "Killed"]
