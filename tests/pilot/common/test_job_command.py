"""`dirac-wms-job` under each shell that is installed, with the pilot's reading of what it leaves."""

import os
import queue
import shutil
import subprocess

import pytest

from dirac_wms.pilot.common import job_command
from dirac_wms.pilot.host.scratch import Scratch
from dirac_wms.pilot.payload.mailbox import Mailbox, mailbox_path
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.wire.live import MAX_PARAMETERS
from tests.support.cluster import PATIENCE_SECONDS, until


class Job:
    def __init__(self, folder, shell):
        self.live = f"{folder}/live"
        self.workspace = Workspace(Scratch(str(folder)), {"job": 7, "attempt": 2})
        self.workspace.create()
        self.mailbox, self.box = Mailbox(self.workspace), mailbox_path(self.workspace)
        self.command = [shell, f"{job_command.install(self.live)}/{job_command.NAME}"]
        self.env = {job_command.MAILBOX: self.box, "DIRAC_WMS_JOB_ID": "7", "DIRAC_WMS_ATTEMPT": "2"}

    def start(self, *words, **env):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([*self.command, *words], env=self.env | env, text=True, **pipes)

    def run(self, *words, **env):
        return finish(self.start(*words, **env))


def finish(process):
    return *process.communicate(timeout=PATIENCE_SECONDS), process.returncode


@pytest.fixture(params=[path for path in map(shutil.which, ("dash", "bash")) if path])
def job(request, tmp_path):
    return Job(tmp_path, request.param)


def test_text_stays_text_and_the_bell_names_the_attempt(job):
    rings = queue.SimpleQueue()
    assert job_command.listen(job.live, rings.put)
    text = "-n  é $(x) `y` \\n %s * '\""
    assert job.run("status", text, "more") == job.run("set", f"a.b={text}", "empty=") == ("", "", 0)
    assert rings.get(timeout=PATIENCE_SECONDS) == {(7, 2)}
    assert job.mailbox.read()
    assert (job.mailbox.status, job.mailbox.parameters) == (f"{text} more", {"a.b": text, "empty": ""})
    assert not job.mailbox.read()


def test_it_does_not_block_on_a_node_where_no_pilot_listens(job):
    os.mkfifo(f"{job.live}/bell")
    assert job.run("status", "x") == ("", "", 0)


def test_bad_input_is_refused_with_its_cause(job):
    for words, cause in (
        ((), "usage:"),
        (("status",), "needs a text"),
        (("status", "é" * 128), "at most 255 bytes"),
        (("status", "a\nb"), "one line"),
        (("set", "a=1", "b"), "NAME=VALUE"),
        (("set", "../a=1"), "a name has"),
        (("set", "a=" + "x" * 1001), "at most 1000 bytes"),
        (("meet",), "a name has"),
        (("meet", "a", "b"), "one barrier"),
        (("meet", "a", "--timeout", "$((1))"), "whole number"),
        (("meet", "a", "--timeout"), "needs a value"),
        (("meet", "a", "--tasks="), "whole number"),
        (("meet", "a", "--tasks", "2"), "give --rank"),
        (("meet", "a", "--tasks", "2", "--rank", "2"), "not below"),
        (("meet", "a", "--message", "x" * 501), "at most 500 bytes"),
    ):
        _, error, code = job.run(*words)
        assert (cause in error, code) == (True, 2), (words, error)
    assert "only inside a job" in job.run("status", "x", DIRAC_WMS_MAILBOX="")[1]
    assert not os.path.exists(job.box)
    assert "at most 100 parameters" in job.run("set", *(f"p{n}=1" for n in range(MAX_PARAMETERS + 1)))[1]


def test_tasks_meet_through_the_folder_alone(job):
    words = ("meet", "go", "--tasks=11", "--message")
    assert job.run(*words, "m0", "--rank", "0", "--timeout", "0") == (
        "",
        "dirac-wms-job: only 1 of 11 tasks reached go in 0 s\n",
        3,
    )
    tasks = [job.start(*words, f"m{rank}", SLURM_PROCID=str(rank)) for rank in range(1, 11)]
    assert {finish(task) for task in tasks} == {("".join(f"{n}\tm{n}\n" for n in range(11)), "", 0)}


def test_a_subjob_waits_for_its_pilots_answer(job):
    assert job.run("meet", "go", "--timeout", "1")[1:] == (
        "dirac-wms-job: not every subjob reached go in 1 s\n",
        3,
    )
    waiting = job.start("meet", "go", "--message", "here")
    until(lambda: job.mailbox.read() and job.mailbox.check_ins["go"]["message"] == "here", "the check-in")
    job.mailbox.answer(
        {"ticket": job.mailbox.check_ins["go"]["ticket"], "messages": ["", "x"], "refusal": ""}
    )
    assert finish(waiting) == ("0\t\n1\tx\n", "", 0)
    assert not job.mailbox.read()


def test_the_pilot_reads_only_a_little_of_plain_files(tmp_path):
    job = Job(tmp_path, "sh")
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    (elsewhere / "status").write_text("not the payload's")
    os.symlink(elsewhere, job.box)
    assert not job.mailbox.read()
    os.unlink(job.box)
    os.mkdir(job.box)
    os.symlink(elsewhere / "status", f"{job.box}/status")
    os.mkfifo(f"{job.box}/parameter.pipe")
    with open(f"{job.box}/parameter.big", "wb") as file:
        file.write(b"\xff" * 100_000)
    assert job.mailbox.read()
    assert (job.mailbox.status, job.mailbox.parameters) == (None, {"big": "\ufffd" * 1000})
