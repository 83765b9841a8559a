"""Attempts that read their log while lines were on their way to it."""

from dirac_wms.wire.early_reads import READ_TOO_EARLY
from tests.support.services import OPERATOR, TRUE


def read_early(world, pilot, job, kind):
    """Returns the logs that the attempt was told to write directly."""
    assert pilot.take() == [job]
    direct = pilot.attempt(job).get("direct_logs")
    pilot.end(job, "failed", message=f"{READ_TOO_EARLY[kind]}. Advice", exit_code=0)
    world.pass_time(world.settings.retry_backoff_seconds + 1, calling=[pilot])
    return direct


def test_the_job_runs_again_for_free_and_at_last_with_a_direct_log(world):
    pilot, job = world.pilot(), world.submit(TRUE + "RetryCount = 0; ShallowRetryCount = 0;")
    assert [read_early(world, pilot, job, "stdout") for _ in range(2)] == [None, None]
    assert (pilot.take(), pilot.attempt(job)["direct_logs"]) == ([job], ["stdout"])
    pilot.end(job)
    assert world.state(job) == "Outputready"
    assert not world.wms.quarantine.records(OPERATOR)


def test_it_fails_where_a_direct_log_did_not_help(world):
    pilot, job = world.pilot(), world.submit()
    told = [read_early(world, pilot, job, kind) for kind in ("stdout", "stdout", "stderr", "stderr")]
    assert told == [None, None, ["stdout"], ["stdout", "stderr"]]
    assert world.state(job) == "Failed"
    assert world.status(job)["MinorStatus"].startswith(READ_TOO_EARLY["stderr"])


def test_a_job_that_works_in_place_is_not_run_again(world):
    pilot = world.pilot(file_systems=({"name": "campus", "paths": ["/data"], "hosts": []},))
    job = world.submit(TRUE + 'SharedFileSystem = "campus"; WorkingDirectory = "/data";')
    read_early(world, pilot, job, "stdout")
    assert world.state(job) == "Failed"
