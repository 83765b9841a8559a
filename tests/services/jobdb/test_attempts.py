import pytest

from dirac_wms.core.errors import BadInput, NotAuthenticated, NotFound, NotPermitted, StaleAttempt
from dirac_wms.core.retry import MAX_INTERRUPTIONS
from dirac_wms.db import tables
from dirac_wms.services.control.service import Kill, Reschedule
from dirac_wms.services.pilots.service import PilotUpdate
from tests.support.services import ANA, LEASE, OPERATOR, TRUE, World, inline, select


def running(world, jdl=TRUE, **options):
    job, pilot = world.submit(jdl, **options), world.pilot()
    assert pilot.take() == [job]
    pilot.start(job)
    return job, pilot


def upload(world, held, kind, data):
    return world.upload(data, lambda upload: world.wms.transfers.keep_upload(held, kind, upload))


def test_a_frozen_pilots_result_is_refused_but_its_logs_and_usage_are_kept_once(world):
    job, frozen = running(world)
    world.pass_time(LEASE + 1)
    other = world.pilot()
    assert other.take() == [job]
    other.end(job, files={"output": inline(b"second"), "stdout": inline(b"two")})

    assert frozen.sync()["stop"] == [(job, 1)]
    with pytest.raises(StaleAttempt):
        upload(world, frozen.claim(job), "output", b"first")
    frozen.end(job, files={"output": inline(b"first"), "stdout": inline(b"one")}, send=False)
    history = world.states(job)
    frozen.sync(lose_reply=True)
    frozen.sync()

    assert world.states(job) == history
    assert world.files(job) == {"output": b"second", "stdout": b"two", "stderr": b""}
    assert [attempt.outcome for attempt in world.rows(tables.attempts)] == ["lost", "succeeded"]
    assert [(result.number, result.cpu_seconds) for result in world.rows(tables.results)] == [
        (1, 50),
        (2, 50),
    ]
    assert [file.data for file in world.rows(tables.files) if file.number == 1] == [b"one"]


def test_output_uploaded_by_an_attempt_that_was_then_killed_is_never_published(world):
    job, pilot = running(world)
    sha256 = upload(world, pilot.claim(job), "output", b"result")
    with pytest.raises(NotFound):
        world.wms.outputs.open(ANA, job, "output")
    world.command(Kill, job)
    pilot.end(job, files={"output": {"sha256": sha256}, "stdout": inline(b"log")})
    assert (world.state(job), world.files(job)) == ("Killed", {"stdout": b"log", "stderr": b""})
    with pytest.raises(NotFound):
        world.wms.outputs.open(ANA, job, "output")


def test_uploaded_output_is_published_with_the_final_report(world):
    job, pilot = running(world)
    pilot.report(job, "exited")
    pilot.sync()
    assert world.state(job) == "Done"
    held = pilot.claim(job)
    pilot.end(job, files={"output": {"sha256": upload(world, held, "output", b"result")}})
    with pytest.raises(StaleAttempt):
        upload(world, held, "stdout", b"afterthought")
    file, size = world.wms.outputs.open(ANA, job, "output")
    with file:
        assert (file.read(), size) == (b"result", 6)


def test_a_report_cannot_publish_a_file_that_it_only_knows_the_hash_of(world):
    job, pilot = running(world)
    pilot.end(job, files={"output": {"sha256": world.sandbox(b"somebody's input")}})
    assert "Outputready" not in world.states(job)
    assert world.rows(tables.files) == []


def test_a_repeated_final_report_counts_once(world):
    job, pilot = running(world)
    pilot.end(job, send=False)
    pilot.sync(lose_reply=True)
    pilot.sync()
    assert world.states(job).count("Outputready") == 1
    assert len(world.rows(tables.attempts)) == len(world.rows(tables.results)) == 1


def test_a_pilot_that_dies_after_its_result_is_accepted_costs_nothing(world):
    job, pilot = running(world)
    pilot.end(job, send=False)
    pilot.sync(lose_reply=True)
    world.pass_time(2 * LEASE)
    assert (world.state(job), world.status(job)["Attempts"]) == ("Outputready", 1)


def test_a_lost_match_reply_is_sent_again(world):
    world.submit(TRUE + "Parameters = 5;")
    pilot = world.pilot(2)
    lost = pilot.sync(lose_reply=True)["jobs"]
    world.restart()
    assert len(lost) == 2
    assert pilot.sync()["jobs"] == lost


def test_a_call_that_was_overtaken_gets_no_jobs(world):
    world.submit(TRUE + "Parameters = 2;")
    pilot = world.pilot()
    late = pilot.call()
    pilot.take()
    assert world.wms.match_maker.sync([late])[0]["jobs"] == []
    assert len(world.rows(tables.attempts)) == 1


def test_a_kill_sent_to_one_attempt_does_not_touch_the_next(world):
    job, first = running(world)
    world.command(Kill, job)
    world.command(Reschedule, job)
    world.settle()
    second = world.pilot()
    assert second.take() == [job]
    assert second.sync()["stop"] == []
    world.pass_time(2 * LEASE, calling=[second])
    first.end(job, "stopped")
    second.end(job)
    assert world.state(job) == "Outputready"


def test_only_its_pilot_with_its_key_speaks_for_an_attempt(world):
    sha256, other_input = world.sandbox(b"input"), world.sandbox(b"another")
    job, pilot = running(world, TRUE + 'InputSandbox = "a";', inputs={"a": sha256})
    held, other = pilot.claim(job), world.pilot()
    other.held = dict(pilot.held)
    other.end(job)
    pilot.attempt(job)["key"] = "wröng"
    pilot.end(job, send=False)
    pilot.sync(lose_reply=True)
    assert world.state(job) == "Running"
    for wrong in (held._replace(pilot_id=other.id), held._replace(key="wröng")):
        with pytest.raises(NotPermitted):
            world.wms.transfers.open_input(wrong, sha256)
        with pytest.raises(NotPermitted):
            upload(world, wrong, "output", b"x")
    with pytest.raises(NotPermitted):
        world.wms.transfers.open_input(held, other_input)
    with world.wms.transfers.open_input(held, sha256)[0] as file:
        assert file.read() == b"input"


def test_the_two_retry_budgets_stay_apart(world):
    job = world.submit(TRUE + "RetryCount = 1; ShallowRetryCount = 2;")
    outcomes = iter(["lost", "failed", "evicted", "lost", "returned", "evicted", "failed"])
    assert len(world.pilot().run_all(lambda job: next(outcomes))) == 7
    assert (world.state(job), world.status(job)["ExitCode"]) == ("Failed", 1)


def test_losses_end_in_failure_with_their_cause(world):
    job, pilot = world.submit(TRUE + "ShallowRetryCount = 1;"), world.pilot()
    while pilot.take():
        pilot.end(job, "lost", message="The input a.txt is gone")
    record = world.status(job)
    assert (record["Status"], record["Attempts"]) == ("Failed", 2)
    assert record["MinorStatus"].startswith("The input a.txt is gone")


def test_an_attempt_that_never_started_spends_no_budget(world):
    job = world.submit(TRUE + "ShallowRetryCount = 0;")
    world.pilot().take()
    world.pass_time(LEASE + 1)
    assert world.state(job) == "Waiting"
    pilot = world.pilot()
    pilot.take()
    pilot.start(job)
    world.pass_time(LEASE + 1)
    assert world.state(job) == "Failed"


def test_a_job_that_is_always_handed_back_ends(tmp_path):
    world = World(f"sqlite:///{tmp_path}/db", tmp_path)
    job = world.submit()
    assert len(world.pilot().run_all(lambda job: "returned")) == MAX_INTERRUPTIONS + 1
    assert world.state(job) == "Failed"


def test_retries_back_off(database_url, tmp_path):
    world = World(database_url, tmp_path, retry_backoff_seconds=10)
    job, pilot = world.submit(TRUE + "RetryCount = 2;"), world.pilot()
    for delay in (10, 20):
        pilot.take()
        pilot.end(job, "failed")
        world.pass_time(delay - 1)
        assert world.state(job) == "Rescheduled"
        world.pass_time(1)
        assert world.state(job) == "Waiting"


def test_an_outage_costs_no_running_job(world):
    job, pilot = running(world)
    silent_job, _ = running(world)
    world.now += 10 * LEASE
    world.restart()
    world.pass_time(LEASE - 1)
    assert world.state(job) == world.state(silent_job) == "Running"
    pilot.end(job)
    world.pass_time(LEASE)
    assert (world.state(job), world.status(job)["Attempts"]) == ("Outputready", 1)
    assert world.state(silent_job) == "Waiting"


@pytest.mark.parametrize("teller", ["agent", "pilot"])
def test_the_jobs_of_a_pilot_that_ended_are_rescheduled_at_once(world, teller):
    job, pilot = running(world)
    if teller == "agent":
        world.wms.pilots.update(OPERATOR, [PilotUpdate(pilot.id, ended="killed by signal 9")])
    else:
        pilot.sync(leaving="killed by signal 9")
    assert world.state(job) == "Rescheduled"
    assert "killed by signal 9" in world.status(job)["MinorStatus"]
    with pytest.raises(NotAuthenticated):
        pilot.sync()


def test_a_running_jobs_log_is_fetched_only_on_request(world):
    job, pilot = running(world)
    outputs = world.wms.outputs
    assert pilot.sync()["peek"] == []
    assert outputs.ask_for_logs(ANA, job)
    assert (pilot.sync()["peek"], outputs.logs_arrived(job)) == ([(job, 1)], False)
    pilot.report(job, "log", files={"stdout": inline(b"so far")})
    assert (pilot.sync()["peek"], outputs.logs_arrived(job)) == ([], True)
    assert outputs.log(ANA, job, "stdout")["data"] == b"so far"
    pilot.end(job, files={"stdout": inline(b"so far, and the rest")})
    assert outputs.log(ANA, job, "stdout") == {"data": b"so far, and the rest", "complete": True}


def test_parameters_describe_the_last_attempt(world):
    job, pilot = running(world)
    world.wms.pilots.update(OPERATOR, [PilotUpdate(pilot.id, "4711")])
    pilot.end(job, memory_mb=12.5)
    (record,) = world.wms.monitoring.parameters(select(job)).items
    assert (
        record["Parameters"].items()
        >= {
            "LocalBatchId": "4711",
            "WorkerNode": f"node{pilot.id}",
            "Memory": 8000,
            "Model": "Z80",
            "CPUConsumed": 50,
            "ExecutionTime": 60,
            "PeakMemory": 12.5,
        }.items()
    )


@pytest.mark.parametrize(
    "fields",
    [{"exit_code": 2**70}, {"files": {"stdout": {"data": "é"}}}, {"files": {"stdout": inline(bytes(10**5))}}],
)
def test_a_wrong_report_is_refused_before_it_joins_a_batch(tmp_path, fields):
    job, pilot = running(World(f"sqlite:///{tmp_path}/db", tmp_path))
    pilot.end(job, send=False, **fields)
    with pytest.raises(BadInput):
        pilot.call()
