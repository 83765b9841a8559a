"""A real Slurm behind a real sshd that wants two keys, of which the agent has only one."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dirac_wms.agents.batch.errors import CutOff, LoginNeeded, Rejected
from dirac_wms.agents.batch.runner import Runner
from dirac_wms.agents.batch.ssh import is_open
from dirac_wms.agents.settings import CeSettings
from tests.batch.contract import start_agent
from tests.support.batch import REAL, over_ssh
from tests.support.cluster import until

pytestmark = REAL


class Person:
    """Has the second key, and does what a message says."""

    def __init__(self, sshd, folder):
        self.sshd, self.socket = sshd, f"{folder}/a socket"
        self.ce = over_ssh({"ssh_socket": self.socket}, sshd)
        self.ce["ssh_options"][0] = f"Port={sshd.environment['SSH_TWO_FACTOR_PORT']}"
        self._before = self._connections()

    def obey(self, message):
        (command,) = re.findall(r"run `(.*?)`", message)
        with_key = f'ssh() {{ command ssh -i {self.sshd.environment["SSH_SECOND_KEY"]} "$@"; }}'
        subprocess.run(["sh", "-c", f"{with_key}; {command}"], check=True, stdout=subprocess.DEVNULL)
        said = subprocess.run(["ssh", "-S", self.socket, "-O", "check", "x"], capture_output=True, text=True)
        self.master = int(re.search(r"pid=(\d+)", said.stderr)[1])

    def log_in_for(self, runner):
        with pytest.raises(LoginNeeded) as refusal:
            runner.run(["true"])
        self.obey(refusal.value.message)
        return refusal.value.message

    def drop(self):
        """As a crash does, which leaves the socket behind."""
        os.kill(self.master, signal.SIGKILL)
        until(lambda: not is_open(self.socket), "the connection to end")

    def connections(self):
        return self._connections() - self._before

    def _connections(self):
        return (self.sshd.folder / "sshd.out").read_text().count("Connection from")


@pytest.fixture
def person(sshd):
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield (person := Person(sshd, folder))
        if is_open(person.socket):
            person.drop()


def test_commands_wait_for_a_session_and_never_dial(person):
    runner = Runner(CeSettings(**person.ce))
    person.log_in_for(runner)
    gate, log = person.sshd.work / "gate", person.sshd.folder / "sshd.out"
    echo = ["sh", "-c", f"until [ -e {gate} ]; do sleep 0.05; done; cat"]
    with ThreadPoolExecutor(3) as threads:
        said = threads.map(lambda number: runner.ask(echo, stdin=number.encode()), "123")
        until(lambda: "no more sessions" in log.read_text(), "a session to be refused")
        gate.touch()
    assert "".join(said) == "123"
    runner.close()
    assert (is_open(person.socket), person.connections()) == (True, 1)


def test_a_connection_that_hangs_can_be_replaced(person):
    runner = Runner(CeSettings(**person.ce, command_timeout_seconds=0.5))
    person.log_in_for(runner)
    os.kill(person.master, signal.SIGSTOP)
    with pytest.raises(CutOff, match="-O exit") as silence:
        runner.run(["true"])
    os.kill(person.master, signal.SIGCONT)
    person.obey(silence.value.message)
    assert Runner(CeSettings(**person.ce)).ask(["echo", "back"]) == "back\n"


def test_another_accounts_socket_is_not_used(person):
    person.log_in_for(runner := Runner(CeSettings(**person.ce)))
    shutil.chown(person.socket, person.sshd.user)
    with pytest.raises(Rejected, match="belongs to another account"):
        runner.run(["true"])
    shutil.chown(person.socket, os.geteuid())


def test_a_refused_login_names_the_setting_and_is_not_repeated(person):
    runner = Runner(CeSettings(**person.ce | {"ssh_socket": ""}))
    for _ in range(3):
        with pytest.raises(LoginNeeded, match=r"Permission denied \(publickey\).*set `ssh_socket`"):
            runner.run(["true"])
    runner.close()
    assert person.connections() == 1


def test_the_users_own_control_master_is_used(person, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(f'ControlMaster auto\nControlPath "{person.socket}"\n')
    (tmp_path / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {tmp_path}/config "$@"\n')
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    person.log_in_for(runner := Runner(CeSettings(**person.ce | {"ssh_socket": ""})))
    assert runner.ask(["id", "-un"]) == f"{person.sshd.user}\n"
    runner.close()
    assert (is_open(person.socket), person.connections()) == (True, 2)


@pytest.mark.e2e
def test_a_dropped_connection_loses_nothing(slurm, person, cluster):
    # The first sbatch submits its job, and then never answers.
    stalled, folder = slurm.work / "stalled", Path(tempfile.mkdtemp(dir=slurm.folder))
    stall = (
        f"mkdir {stalled} 2>/dev/null || exec $real; $real >/dev/null; touch {stalled}/sent; exec sleep 20"
    )
    script = f'#!/bin/sh\nreal="{shutil.which("sbatch")} $*"\n{stall}\n'
    (folder / "sbatch").write_text(script)
    for path in (folder, folder / "sbatch"):
        path.chmod(0o755)
    environment = {**slurm.environment, "PATH": f"{folder}:/usr/bin:/bin"}
    quick = {"poll_seconds": 0.3, "max_idle_seconds": 0.3, "environment": environment}
    ce = slurm.settings(type="slurm", **quick) | person.ce

    def reason():
        return "".join(each["Reason"] for site in cluster.client.sites() for each in site["CEs"])

    def login_request():
        return until(lambda: "A login is needed" in (words := reason()) and words, "a request to log in")

    first, agent = cluster.submit('Executable = "/bin/true";'), start_agent(cluster, ce)
    request, config = login_request(), cluster.write("doctor.yaml", json.dumps({"ces": [ce]}))
    command = re.search(r"`(.*)`", request)[1]
    assert shlex.split(command)[:4] == ["ssh", "-fNM", "-S", person.socket]
    for code, *words in ([0, "sites"], [0, "why", first], [1, "doctor", "--config", config]):
        assert command in cluster.cli(*words, code=code).stdout, words
    assert (person.connections(), cluster.client.pilots()) == (0, [])

    person.obey(request)
    until((stalled / "sent").exists, "a submission")
    person.drop()
    request = login_request()
    assert cluster.await_state(first, "Outputready")["Attempts"] == 1
    until(lambda: not slurm.run("squeue", "-h"), "the pilot to end")

    second = cluster.submit('Executable = "/bin/true";')
    person.obey(request)
    assert cluster.await_state(second, "Outputready")["Attempts"] == 1
    until(lambda: not list(slurm.work.glob("dw*")), "the pilots' folders to go")
    agent.terminate()
    agent.wait()
    ran_in = [cluster.client.parameters(job)[0]["Parameters"]["LocalBatchId"] for job in (first, second)]
    assert sorted(each["BatchID"] for each in cluster.client.pilots()) == sorted(ran_in)
    assert "failed; pausing" not in cluster.logs()
    assert (is_open(person.socket), person.connections()) == (True, 2)
