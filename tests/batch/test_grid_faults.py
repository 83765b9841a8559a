"""The `grid` CE against a real server that runs no job."""

import signal

import pytest

from dirac_wms.agents.batch.base import BatchJob, JobRef, State, new_name
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.batch.registry import open_system
from dirac_wms.agents.settings import CeSettings
from tests.support.cluster import Cluster

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("other")) as cluster:
        cluster.start_server()
        yield cluster


@pytest.fixture
def login(other, tmp_path):
    path = tmp_path / "login"
    path.touch(0o600)
    path.write_text(other.cli("token", "create", new_name(), "--login").stdout)
    return path


@pytest.fixture
def job(tmp_path):
    (tmp_path / "private").write_text("a token")
    return BatchJob(name=new_name(), folder=tmp_path, body="true", files=(tmp_path / "private",), gpus=1)


def grid(login, seconds=60, **options):
    options = {"login_file": str(login), **options}
    return open_system(CeSettings(type="grid", options=options, command_timeout_seconds=seconds))


def test_a_repeated_submission_is_the_same_job(other, login, job):
    batch_id = grid(login).submit(job)
    assert grid(login).submit(job) == batch_id
    assert "a token" not in other.client.jdl(int(batch_id))
    other.await_state(int(batch_id), "Waiting")
    assert grid(login).count_queued() == 1


def test_jobs_are_kept_through_a_change_of_group(login, job):
    refs = [job.ref(grid(login).submit(job)), JobRef(name="gone", folder=job.folder, batch_id="999999")]
    system = grid(login, job_group="new")
    assert [each.state for each in system.status(refs)] == [State.QUEUED, State.MISSING]
    system.cancel(refs)
    assert [each.state for each in system.status(refs)] == [State.ENDED, State.MISSING]


def test_a_login_file_must_be_private_and_whole(login):
    login.chmod(0o644)
    with pytest.raises(Rejected, match="mode must be 0600"):
        grid(login).check_access()
    login.chmod(0o600)
    login.write_text("nonsense")
    with pytest.raises(Rejected, match="login"):
        grid(login).check_access()
    login.unlink()
    with pytest.raises(Rejected, match="can't read"):
        grid(login).check_access()


def test_a_revoked_token_is_named(other, login, job):
    assert "admits" in grid(login).check_access()
    other.client.revoke_token(max(token["TokenID"] for token in other.client.tokens()))
    with pytest.raises(Rejected, match="token"):
        grid(login).submit(job)


def test_a_silent_server_fails_the_poll(other, login, job):
    other.server.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(Uncertain, match=r"no answer in 0\.2 s"):
            grid(login, 0.2).status([job.ref()])
    finally:
        other.server.send_signal(signal.SIGCONT)


def test_a_server_that_is_down_takes_no_job_and_loses_none(other, login, job):
    system = grid(login)
    ref = job.ref(system.submit(job))
    other.stop_server()
    try:
        with pytest.raises(Rejected, match="refused"):
            system.submit(job)
        with pytest.raises(BatchError, match="refused"):
            system.status([ref])
    finally:
        other.start_server()
    assert system.status([ref])[0].state is State.QUEUED
