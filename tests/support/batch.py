"""Real batch systems, from scripts/batch-system.

pytestmark = REAL

@pytest.fixture(scope="module")
def arc():
    with real_system("arc") as system:
        yield system
"""

import contextlib
import errno
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.needs import ROOT, missing

# One worker runs them all, since several at once would crowd out the other tests.
REAL = [pytest.mark.server, pytest.mark.xdist_group("batch"), pytest.mark.timeout(600)]
PYTHON = "/usr/bin/python3"

_NOT_INSTALLED = 3
# No recipe listens on more than this many, which start at its PORT.
_PORTS = 8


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
    """Starts one of its own, with new ports and a new folder. `settings` are the recipe's."""
    if os.geteuid():
        missing(name, "its tests need root")
    with _held_ports() as port:
        # Short, and open to other accounts, unlike pytest's.
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir="/tmp"))
        try:
            started = _script(name, "start", folder, PORT=str(port), **settings)
            if started.returncode == _NOT_INSTALLED:
                missing(name, f"run scripts/batch-system {name} install")
            assert started.returncode == 0, started.stderr
            pairs = (shlex.split(line)[1].split("=", 1) for line in started.stdout.splitlines())
            yield RealSystem(folder, dict(pairs))
        finally:
            _script(name, "stop", folder)
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _held_ports():
    """The first of a run of free ports.

    A fixed one may belong to an outgoing connection, even a minute after its end, or to an earlier run's
    daemon. These stay bound, so the kernel gives them to nobody, but a daemon that asks can listen on them.
    """
    while True:
        first = 20_000 + secrets.randbelow(10_000)
        with contextlib.ExitStack() as stack:
            try:
                for port in range(first, first + _PORTS):
                    holder = stack.enter_context(socket.socket())
                    holder.bind(("127.0.0.1", port))
                    # Only now, or it could have shared the port with another holder.
                    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                continue
            yield first
            return


def _script(*words, **settings):
    command = [ROOT / "scripts/batch-system", *words]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
