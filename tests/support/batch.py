"""Real batch systems, from scripts/batch-system.

pytestmark = REAL

@pytest.fixture(scope="module")
def slurm():
    with real_system("slurm") as system:
        yield system
"""

import contextlib
import fcntl
import os
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.needs import ROOT, missing

# Their ports are fixed, so one worker runs them all. The time-out allows for waiting on another test run.
REAL = [pytest.mark.server, pytest.mark.xdist_group("batch"), pytest.mark.timeout(600)]
PYTHON = "/usr/bin/python3"

_NOT_INSTALLED = 3
_NETWORK = "/proc/thread-self/ns/net"
_first_network = os.readlink(_NETWORK)
_started = {}


@dataclass
class RealSystem:
    folder: Path
    environment: dict  # what its clients need

    @property
    def user(self):
        return self.environment["JOB_USER"]

    @property
    def work(self):
        """A folder that belongs to `user`."""
        return self.folder / "work"

    def settings(self, **changes):
        """CE settings that submit as `user`, through sudo."""
        reach = {"run_as": self.user, "work_folder": str(self.work), "environment": self.environment}
        return {**reach, "python": PYTHON, **changes}

    def run(self, *words):
        """A command's output, run as root."""
        words, environment = [str(word) for word in words], os.environ | self.environment
        return subprocess.run(words, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def over_ssh(settings, sshd):
    """The same CE, reached through `real_system("sshd")`."""
    given = sshd.environment
    options = [
        f"Port={given['SSH_PORT']}",
        f"IdentityFile={given['SSH_KEY']}",
        f"UserKnownHostsFile={given['SSH_KNOWN_HOSTS']}",
    ]
    return {**settings, "run_as": "", "ssh": given["SSH_DESTINATION"], "ssh_options": options}


@contextlib.contextmanager
def real_system(name, **settings):
    """Starts it, or shares the one that this process has. Another process waits until it has stopped.

    To avoid a deadlock, take several in alphabetical order, but sshd last. `settings` are the recipe's.
    """
    if name in _started:
        assert not settings, f"{name} has been started without these"
        yield _started[name]
        return
    if os.geteuid():
        missing(name, "its tests need root")
    with open(f"/run/lock/dirac-wms-{name}.lock", "a") as lock:
        # Another network namespace has ports of its own.
        if os.readlink(_NETWORK) == _first_network:
            fcntl.flock(lock, fcntl.LOCK_EX)
        # Short, and open to other accounts, unlike pytest's.
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir="/tmp"))
        try:
            started = _script(name, "start", folder, **settings)
            if started.returncode == _NOT_INSTALLED:
                missing(name, f"run scripts/batch-system {name} install")
            assert started.returncode == 0, started.stderr
            pairs = (shlex.split(line)[1].split("=", 1) for line in started.stdout.splitlines())
            _started[name] = RealSystem(folder, dict(pairs))
            yield _started[name]
        finally:
            _started.pop(name, None)
            _script(name, "stop", folder)
            shutil.rmtree(folder, ignore_errors=True)


def _script(*words, **settings):
    command = [ROOT / "scripts/batch-system", *words]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
