"""A stand-in for the `drmaa` package does what a healthy library can't be made to do."""

import os
import subprocess
from dataclasses import replace

import pytest

from dirac_wms.agents.batch.base import SCRIPT_NAME, State
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.batch.polling import ASKED_IN_A_POLL
from dirac_wms.core.errors import BadInput
from tests.batch.canned import Canned
from tests.support.needs import ROOT

PACKAGE = """
import os, pathlib, time, types

HERE = pathlib.Path(__file__).parent
class DrmaaException(Exception): pass
class InvalidJobException(DrmaaException): pass
class DrmCommunicationException(DrmaaException): pass
errors = types.SimpleNamespace(DrmaaException=DrmaaException)
wrappers = types.SimpleNamespace(drmaa_set_attribute=None)
helpers = types.SimpleNamespace(c=lambda *_: None)

def act(*_):
    print("a banner 123", flush=True)
    with open(HERE / "calls", "a") as calls:
        calls.write("call\\n")
    return eval((HERE / "action").read_text())

class Session:
    drmsInfo = "stand-in"
    initialize = deleteJobTemplate = exit = lambda *_: None
    createJobTemplate = lambda _: types.SimpleNamespace()
    runJob = jobStatus = control = act
    JOB_IDS_SESSION_ANY, TIMEOUT_NO_WAIT = "any", 0

    def wait(self, *_):
        (ended := next(HERE.glob("ended.*"))).unlink()
        how = {"hasSignal": True, "terminatedSignal": "SIGKILL", "wasAborted": False}
        return types.SimpleNamespace(jobId=ended.suffix[1:], **how)

def fail(error):
    raise error
"""


@pytest.fixture
def library(tmp_path):
    canned, opened = Canned(tmp_path, "drmaa"), []
    (tmp_path / "drmaa.py").write_text(PACKAGE)
    canned.does = (tmp_path / "action").write_text

    def start(**settings):
        opened.append(canned.system(environment={"PYTHONPATH": f"{tmp_path}:{ROOT}"}, **settings))
        return opened[-1]

    def refs(*ids):
        found = Canned.refs(canned, *ids)
        for ref in found:
            (tmp_path / f"{ref.name}.id").write_text(f"{ref.batch_id}\n")
        return found

    canned.start, canned.refs = start, refs
    yield canned
    for system in opened:
        system.close()


def run_script(job):
    return subprocess.run(["sh", job.folder / SCRIPT_NAME], env={"PATH": os.defpath, "JOB_ID": "41"})


def lose_submission(library):
    job = library.job(body="echo >>runs")
    library.does("os._exit(1)")
    with pytest.raises(Uncertain, match="crashed"):
        library.start().submit(job)
    library.does("'running'")
    return job


def test_a_hanging_call_is_ended_and_the_next_has_a_new_session(library):
    system = library.start()
    system.check_access()
    library.does("time.sleep(1000)")
    # Only now, since a session may be slow to open.
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Uncertain, match=r"no answer in 0\.3 s"):
        patch.setattr(system._session, "_seconds", 0.3)
        system.status(library.refs("1"))
    library.does("'running'")
    assert system.status(library.refs("1"))[0].state is State.RUNNING


def test_a_job_whose_submission_was_lost_is_adopted_when_it_starts(library):
    job, restarted = lose_submission(library), library.start()
    assert restarted.status([job.ref()])[0].state is State.UNKNOWN
    with pytest.raises(Uncertain, match="sent before"):
        restarted.submit(job)
    run_script(job)
    run_script(job)
    (found,) = restarted.status([job.ref()])
    assert (found.state, found.batch_id, found.exit_code) == (State.ENDED, "41", 0)
    assert (job.folder / "runs").read_text() == "\n"


def test_a_lost_job_that_is_given_up_can_never_run(library):
    job = lose_submission(library)
    os.utime(job.folder / f"{job.name}.sent", (0, 0))
    assert library.start().status([job.ref()])[0].state is State.MISSING
    run_script(job)
    assert not (job.folder / "runs").exists()


def test_a_job_that_answers_term_with_zero_is_no_success(library):
    job, system = library.job(body="trap 'exit 0' TERM; kill -s TERM 0"), library.start()
    library.does("'41'")
    system.submit(job)
    subprocess.run(["sh", job.folder / SCRIPT_NAME], start_new_session=True)
    library.does("'done'")
    (found,) = system.status([job.ref("41")])
    assert (found.state, found.exit_code) == (State.ENDED, None)


@pytest.mark.parametrize(
    ("action", "state"),
    [
        ("'undetermined'", "unknown"),
        ("'new'", "unknown"),
        ("fail(InvalidJobException())", "missing"),
        ("fail(DrmaaException('slurm_load_jobs error: Invalid job id specified,job_id: 1'))", "missing"),
    ],
)
def test_only_a_job_that_the_library_denies_is_missing(library, action, state):
    library.does(action)
    assert library.start().status(library.refs("1"))[0].state.value == state


def test_an_id_that_may_be_another_jobs_is_left_alone(library):
    library.does("'failed'")
    ended, other = library.refs("1", "2")
    (library.folder / f"{ended.name}.exit").write_text("0\n")
    system, jobs = library.start(), [ended, replace(other, batch_id="3")]
    system.cancel(jobs)
    assert [it.state for it in system.status(jobs)] == [State.ENDED, State.MISSING]
    assert not library.calls()


def test_one_refusal_does_not_keep_other_jobs_from_being_cancelled(library):
    library.does(
        "'running' if len(_) == 2 else fail(DrmaaException('denied')) if _[1] == '1' "
        "else (HERE / f'cancelled.{_[1]}').touch()"
    )
    with pytest.raises(BatchError, match="denied"):
        library.start().cancel(library.refs("1", "2"))
    assert (library.folder / "cancelled.2").exists()


@pytest.mark.parametrize(
    "error",
    [
        "DrmCommunicationException('Unable to contact qmaster')",
        "DrmaaException('slurm_load_jobs error: Unable to contact slurm controller (connect failure)')",
    ],
)
def test_a_failed_poll_raises(library, error):
    library.does(f"fail({error})")
    with pytest.raises(BatchError, match="Unable to contact"):
        library.start().status(library.refs(*"12345"))
    assert len(library.calls()) == 3


@pytest.mark.parametrize(
    ("action", "words"), [("fail(DrmaaException('bad record'))", "bad record"), ("os._exit(1)", "crashed")]
)
def test_a_lasting_error_about_one_job_hides_no_other(library, action, words):
    library.does(f"{action} if _[1] == '1' else 'running'")
    system, refs = library.start(), library.refs("1", "2")
    for _ in range(2):
        bad, good = system.status(refs)
        assert (bad.state, words in bad.reason, good.state) == (State.UNKNOWN, True, State.RUNNING)


def test_such_an_error_is_no_outage_when_that_job_is_the_only_one(library):
    library.does("fail(DrmaaException('bad record'))")
    assert library.start().status(library.refs("1"))[0].state is State.UNKNOWN


@pytest.mark.parametrize("mark", ["exit", "claim"])
def test_one_jobs_unreadable_mark_hides_no_other(library, mark):
    library.does("'queued_active'")
    refs = library.refs("1", "2")
    (library.folder / f"{refs[0].name}.{mark}").mkdir()
    bad, good = library.start().status(refs)
    assert (bad.state, "can't read" in bad.reason, good.state) == (State.UNKNOWN, True, State.QUEUED)


def test_a_job_that_can_be_neither_cancelled_nor_asked_about_keeps_no_other(library):
    library.does("fail(DrmaaException('denied')) if _[1] == '1' else (HERE / f'cancelled.{_[1]}').touch()")
    with pytest.raises(BatchError, match="denied"):
        library.start().cancel(library.refs("1", "2"))
    assert (library.folder / "cancelled.2").exists()


def test_a_poll_asks_about_a_fixed_number_of_jobs_in_turn(library):
    library.does("'running'")
    system, refs = library.start(), library.refs(*map(str, range(3 * ASKED_IN_A_POLL)))
    for polls in (1, 2, 3):
        running = sum(it.state is State.RUNNING for it in system.status(refs))
        assert running == len(library.calls()) == polls * ASKED_IN_A_POLL
    # Ends don't wait for their turn.
    for ref in refs[-50:]:
        (library.folder / f"ended.{ref.batch_id}").touch()
    assert [it.reason for it in system.status(refs)][-51:] == ["running", *["ended by SIGKILL"] * 50]


def test_a_missing_library_is_a_rejection_with_advice(library):
    system = library.system(options={"library": str(library.folder / "absent.so")})
    job = library.job()
    with pytest.raises(Rejected, match=r"options\.library"):
        system.submit(job)
    assert library.start().status([job.ref()])[0].state is State.MISSING


def test_another_system_has_its_own_words(library):
    options = {
        "always": "",
        "cores": "--cpus-per-task={cores}",
        "memory": "--mem={memory_mb}",
        "wall_time": "none",
    }
    text = library.system(options=options).preview(library.job(cores=4, memory_mb=900, seconds=3700))
    assert "drmaa_native_specification = --cpus-per-task=4 --mem=900\n" in text
    assert "drmaa_wct_hlimit = 01:01:40\n" in text


@pytest.mark.parametrize(
    "settings",
    [
        *({"queue": "a -V"}, {"account": "-V"}, {"ssh": "login"}, {"options": {"gpus": "{gpu}"}}),
        {"gpus": 1, "options": {"gpus": "none"}},
    ],
)
def test_wrong_settings(library, settings):
    with pytest.raises(BadInput):
        library.system(**settings)
