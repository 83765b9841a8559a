"""Which checkpoint stands, what attempts cost a job that makes them, and when they go."""

import pytest

from dirac_wms import jdl
from dirac_wms.client.why import cause_lines
from dirac_wms.core import retry
from dirac_wms.core.checkpoints import MAX_RESTARTS, MAX_STALLS
from dirac_wms.core.errors import BadInput, NotFound, NotPermitted, StaleAttempt
from dirac_wms.services.control.commands import Kill, Reschedule
from dirac_wms.services.matching.sites import SiteState
from dirac_wms.wire.startup import TIME_RAN_OUT
from tests.services.redo.test_mending import mend, script
from tests.support.archive import delete, jump, stored_files
from tests.support.checkpoints import SAVING, resume, save
from tests.support.services import ANA, LEASE, OPERATOR, TRUE, select
from tests.support.speculation import Tail, attempts_of


def begin(pilot, **asked):
    """Starts the next job. Returns its claim, and the checkpoint that it was given."""
    (job,) = pilot.take()
    found = resume(pilot.world, claim := pilot.claim(job), **asked)
    pilot.start(job)
    return claim, found


def history(world, job):
    return [step["MinorStatus"] for step in world.wms.monitoring.history(select(job)).items]


def used_bytes(world):
    return world.wms.sandboxes.quotas(ANA)[0]["Bytes"]


def test_the_next_attempt_starts_from_the_last_checkpoint_of_a_valid_one(world):
    job, frozen, other = world.submit(SAVING), world.pilot(), world.pilot(site="B")
    stale, found = begin(frozen)
    assert found is None and frozen.attempt(job)["checkpoint"] == {"files": ["state"], "exit_code": 85}
    first = save(world, stale, b"one")
    for data, serial in [(b"second", 2), (b"second", 2), (b"one", 1)]:
        save(world, stale, data, serial, seconds=50.0 * serial)
    with pytest.raises(NotFound):
        world.wms.checkpoints.open(stale, first)
    world.pass_time(2 * LEASE, calling=[other])
    with pytest.raises(StaleAttempt):
        save(world, stale, b"too late", 3)
    world.restart()
    claim, found = begin(other)
    assert (found, used_bytes(world)) == (b"second", 6)
    with pytest.raises(NotPermitted):
        resume(world, claim._replace(key=stale.key))

    shown = world.status(job)["Checkpoint"]
    assert shown == {
        "Number": 2,
        "Attempt": 1,
        "Time": "2027-01-15T08:00:00.000Z",
        "Seconds": 100,
        "Bytes": 6,
    }
    assert "Checkpoint 2 holds 2 minutes of work" in cause_lines(world.wms.why.job(ANA, job), job, False)[-1]
    other.end(job)
    jump(world, 2 * 24 * 3600)
    assert "Checkpoint" not in world.status(job) and (used_bytes(world), stored_files(world)) == (0, [])


def test_a_job_without_the_attributes_can_store_none(world):
    job, pilot = world.submit(), world.pilot()
    pilot.take()
    with pytest.raises(NotPermitted, match="has no CheckpointFiles"):
        world.wms.checkpoints.admit(pilot.claim(job))


def test_progress_spends_nothing_and_needs_no_longer_pilot(world, monkeypatch):
    monkeypatch.setattr(retry, "MAX_INTERRUPTIONS", 1)
    job = world.submit(SAVING + 'ShallowRetryCount = 0; WallTime = "100 h";')
    pilot = world.pilot(seconds=3600)
    for serial, outcome in enumerate(["lost", "evicted"] * 3, 1):
        save(world, begin(pilot)[0], b"%d" % serial, serial)
        pilot.end(job, outcome, message=TIME_RAN_OUT, wall_seconds=3500.0)
    save(world, begin(pilot)[0], b"last", 7)
    pilot.end(job, "failed")
    assert world.state(job) == "Failed"


def test_it_goes_to_any_pilot_that_can_save_it(world):
    job = world.submit(SAVING + 'CPUTime = "100 h";')
    world.pilot(site="long", seconds=10**6)
    assert not world.pilot(site="old", pilot_level=3).take()
    assert not world.pilot(site="direct", mode="direct").take(batch_slots=1, free=False)
    verdicts = {each["Site"]: each["Obstacles"] for each in world.wms.why.job(ANA, job)["Causes"][0]["Sites"]}
    assert "direct mode" in verdicts["direct"][0]["Reason"]
    short = world.pilot(seconds=3600)
    assert not short.take(seconds_left=500) and short.take(seconds_left=700) == [job]


def test_attempts_that_save_nothing_new_end_the_job_and_reschedule_resumes_it(world):
    job, pilot = world.submit(SAVING), world.pilot(seconds=3600)
    save(world, begin(pilot)[0], b"one")
    pilot.end(job, "evicted")
    for _ in range(MAX_STALLS):
        begin(pilot)
        pilot.end(job, "evicted", message=TIME_RAN_OUT, wall_seconds=3500.0)
    assert world.state(job) == "Failed" and "No progress: 10 attempts" in world.status(job)["MinorStatus"]
    for _ in range(2):
        world.command(Reschedule, job)
        world.settle()
        assert begin(pilot)[1] == b"one"
        world.command(Kill, job)
        pilot.end(job, "stopped")
    delete(world, job)
    jump(world, 1000)
    assert world.status(job)["Archived"] and "Checkpoint" not in world.status(job)
    assert (used_bytes(world), stored_files(world)) == (0, [])


@pytest.mark.parametrize("flaw", ["is damaged or lost", "was made from other input"])
def test_a_useless_checkpoint_is_reported_and_cannot_keep_a_job_going_for_ever(world, flaw):
    job, pilot, sha256 = world.submit(SAVING), world.pilot(), ""
    for number in range(MAX_RESTARTS + 1):
        claim, found = begin(pilot, **{"damaged": sha256} if "lost" in flaw else {"made_from": "others"})
        assert (found, used_bytes(world)) == (None, 0)
        sha256 = save(world, claim, b"%d" % number)
        pilot.end(job, "evicted")
    assert history(world, job).count(f"Starts afresh, since its checkpoint {flaw}") == MAX_RESTARTS
    assert world.state(job) == "Failed" and "No progress" in world.status(job)["MinorStatus"]


@pytest.mark.parametrize("how", ["Preempt", SiteState.DRAINING, SiteState.BANNED])
def test_an_eviction_waits_for_the_checkpoint_unless_the_site_is_banned(world, how):
    world.wms.policies.change(OPERATOR, {"Preempt": "RemoteWallClockTime > 10"})
    job, pilot = world.submit(SAVING), world.pilot()
    claim, _ = begin(pilot)
    about = {"job": job, "attempt": 1}
    if how == "Preempt":
        pilot.sync(usage=[{**about, "memory_mb": 1, "cpu_seconds": 1, "wall_seconds": 20}])
    else:
        world.wms.sites.set_state(OPERATOR, "A", how, "", evict=True)
    reply = pilot.sync(live={})
    if how is SiteState.BANNED:
        assert reply["stop"] == [(job, 1)]
        return
    reason = reply["live"]["orders"][0]["vacate"]
    assert reason.startswith("Evicted") and not reply["stop"]
    assert "live" not in pilot.sync(live={"words": [{**about, "vacating": True}]})
    save(world, claim, b"in time")
    pilot.end(job, "evicted", message=reason)
    assert begin(world.pilot(site="B"))[1] == b"in time"


def test_a_mended_program_starts_afresh(world):
    job, pilot = world.submit(SAVING), world.pilot()
    save(world, begin(pilot)[0], b"old")
    pilot.end(job, "failed")
    mend(world, SAVING + 'Arguments = "mended";', job=job)
    assert "Checkpoint" not in world.status(job)
    assert (begin(pilot)[1], used_bytes(world)) == (None, 0)


@pytest.mark.same_sql
@pytest.mark.parametrize(
    ("rest", "scope", "text", "change", "is_kept"),
    [
        ('Parameters = 1; MergeExecutable = "/bin/m";', "all", "same", 'MergeArguments = "x";', True),
        ("Parameters = 1;", "failed", "same", "WallTime = 9000;", True),
        ("Parameters = 1;", "failed", "other", "", False),
        ("", "failed", "same", "WallTime = 9000;", True),
        ("", "failed", "other", "", False),
        ("", "all", "same", "WallTime = 9000;", False),
    ],
)
def test_a_mend_that_leaves_its_program_as_it_was_loses_no_work(world, rest, scope, text, change, is_kept):
    written = SAVING.replace("/bin/true", "run.sh") + rest
    root, pilot = world.submit(written, inputs=script(world, "same")), world.pilot()
    claim, _ = begin(pilot)
    save(world, claim, b"two days")
    pilot.end(claim.job_id, "evicted")
    mend(world, written + change, scope, root, inputs=script(world, text, mtime=2e9))
    assert begin(pilot)[1] == (b"two days" if is_kept else None)
    assert ("Checkpoint" in world.status(claim.job_id)) == is_kept


def test_a_node_starts_afresh_when_the_one_before_it_is_redone(world):
    parent = world.submit(f"Nodes = [a = [{TRUE}]; b = [{SAVING}]]; Dependencies = {{{{a, b}}}};")
    pilot = world.pilot()
    pilot.end(*pilot.take())
    save(world, begin(pilot)[0], b"from the old result")
    world.wms.redo.jobs(ANA, [parent + 1], "Redone")
    pilot.end(parent + 2, "stopped")
    pilot.end(*pilot.take())
    assert (begin(pilot)[1], used_bytes(world)) == (None, 0)


@pytest.mark.parametrize(("made_from", "wasted_seconds"), [("inputs", 10), ("others", 60)])
def test_saved_work_is_no_waste_if_the_result_used_it(world, made_from, wasted_seconds):
    job, pilot = world.submit(SAVING), world.pilot()
    claim, _ = begin(pilot)
    world.now += 60
    save(world, claim, b"one", seconds=50.0)
    pilot.end(job, "evicted", wall_seconds=60.0)
    begin(pilot, made_from=made_from)
    world.now += 60
    pilot.end(job)
    for _ in ("live", "archived"):
        world.now += 1
        total = world.wms.accounting.report(OPERATOR)["Total"]
        assert total["WastedCoreSeconds"] == pytest.approx(wasted_seconds)
        delete(world, job)
        world.settle()


def test_resumed_subjobs_are_judged_by_all_of_their_work(world):
    parent, pilot = world.submit(SAVING + "Parameters = 9;"), world.pilot(9)
    *moved, steady = sorted(pilot.take())
    for job in (*moved, steady):
        pilot.start(job)
    world.now += 990
    for job in moved:
        resume(world, pilot.claim(job))
        save(world, pilot.claim(job), b"%d" % job, seconds=990.0)
        pilot.end(job, "evicted")
    for job in pilot.take():
        resume(world, pilot.claim(job))
        pilot.start(job)
    world.now += 10
    for job in moved:
        pilot.end(job, wall_seconds=10.0)
    assert world.status(parent)["Stragglers"]["Count"] == 0


def test_of_two_attempts_the_checkpoint_of_the_one_that_is_further_stands(world):
    tail = Tail(world, SAVING.removeprefix(TRUE) + "Parameters = 4;")
    first = tail.first.claim(tail.job)
    resume(world, first)
    save(world, first, b"first's 1", seconds=30.0)
    second = tail.doubled().other.claim(tail.job)
    assert resume(world, second) == b"first's 1"
    save(world, first, b"first's 2", 2, seconds=100.0)
    for claim, data, serial, standing in [
        (second, b"second's 2", 2, (2, 1)),
        (second, b"second's 3", 3, (3, 2)),
        (first, b"first's 3", 3, (3, 2)),
    ]:
        save(world, claim, data, serial, seconds=10.0)
        shown = world.status(tail.job)["Checkpoint"]
        assert (shown["Number"], shown["Attempt"]) == standing
    tail.other.end(tail.job)
    assert used_bytes(world) == 0 and attempts_of(world, tail.job)[0].saved_seconds == 30


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("Parameters = 2;", [False, True, True]),
        ("Parameters = 2; Splittable = true; NbEvents = 1; EventsPerJob = 1;", [False, False, True, True]),
        ('InputData = "/raw/*"; OpenEnded = true; FilesPerJob = 1;', [True]),
    ],
)
def test_subjobs_make_checkpoints_and_merges_do_not(world, split, expected):
    world.put("/raw/a")
    world.submit(f'{SAVING} {split} MergeExecutable = "/bin/true";')
    pilot, has_them = world.pilot(), []
    pilot.run_all(lambda job: has_them.append("checkpoint" in job) or "succeeded")
    assert sorted(has_them) == expected


SHARED = 'SharedFileSystem = "home";'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TRUE + 'CheckpointFiles = "a";', "CheckpointFiles: this needs CheckpointExitCode"),
        (TRUE + "CheckpointExitCode = 85;", "CheckpointExitCode: this needs CheckpointFiles"),
        (TRUE + "Nodes = {[CheckpointExitCode = 85]};", "CheckpointExitCode: this needs CheckpointFiles"),
        (SAVING.replace("85", "0"), "CheckpointExitCode: .*1"),
        (SAVING.replace("85", "256"), "CheckpointExitCode: .*255"),
        (SAVING.replace("state", "../state"), "CheckpointFiles: .*outside the job's folder"),
        (SAVING.replace("state", "std.out"), "the logs are always saved"),
        (SAVING + SHARED + 'WorkingDirectory = "/home/a";', "CheckpointFiles: .* with WorkingDirectory"),
        (SAVING + SHARED + 'StdOutputPath = "/home/a";', "CheckpointFiles: .* with StdOutputPath"),
        (SAVING + 'NodeGroups = {"2:ppn=2"};', "CheckpointFiles: .* with NodeGroups"),
    ],
)
def test_what_cannot_work_is_refused_by_name(text, cause):
    with pytest.raises(BadInput, match=cause):
        jdl.parse(text, "job.jdl").require_no_refusal()
