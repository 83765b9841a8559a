"""The operator's guide, typed by the accounts that it names, on a real MariaDB and a real Slurm.

Its machines are one folder here, and its addresses are on loopback. Of the blocks that are set off as
quotations only `systemctl` counts, for which the test runs the unit's own command.
"""

import contextlib
import os
import pwd
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.isolation.quick_start import QuickStart
from tests.support.accounts import MAPPED, PILOT, mapped_accounts
from tests.support.batch import REAL, real_system
from tests.support.cluster import PATIENCE_SECONDS, Cluster, until
from tests.support.mariadb import HOW, MariaDB, memory_folder
from tests.support.needs import ROOT, free_port, program

pytestmark = [*REAL, pytest.mark.e2e]

PAGE = ROOT / "docs/operators/guide.md"


class Machines:
    """What the guide's first step leaves: the accounts, the command, and a MariaDB with nothing in it."""

    def __init__(self, folder, slurm, mariadb):
        self.folder = folder
        self.accounts = {"root": "root", "dirac-wms": PILOT, "pilots": slurm.user, **MAPPED}
        self.daemons = []
        self._slurm = slurm
        for name in ("opt", "etc/systemd/system", "var/backups"):
            self._make(name, "root")
        for name in self.accounts:
            self._make(f"home/{name}", name)
        self._make("var/lib/dirac-wms", "dirac-wms")  # as the unit's StateDirectory does
        shutil.copytree(ROOT / "services", self.home("root") / "services")

        QuickStart(folder / "opt", PILOT, {})
        self._bin = self._make("opt/dirac-wms/bin", "root")
        self._command("dirac-wms", folder / "opt/venv/bin/python", "-m", "dirac_wms")
        self._command("mariadb", program("mariadb", HOW), "--no-defaults", f"--socket={mariadb.socket}")
        self._make("home/pilots/.local", "pilots")
        (self._make("home/pilots/.local/bin", "pilots") / "dirac-wms").symlink_to(self._bin / "dirac-wms")
        mariadb._run("DROP USER wms@'127.0.0.1'")
        self._changes = {
            r"(?<![\w/])/(?=etc/|opt/|var/)": f"{folder}/",
            r"(wms\.example\.org|0\.0\.0\.0):8642": f"127.0.0.1:{free_port()}",
            r":3306/": f":{mariadb.port}/",
            r"(?<= -[og] | as )dirac-wms": PILOT,
        }

    def home(self, name):
        return self.folder / "home" / name

    def localized(self, text):
        for pattern, ours in self._changes.items():
            text = re.sub(pattern, ours, text)
        return text

    def run(self, name, script):
        """Returns what it printed."""
        for login in re.findall(r"< (\w+\.login)", script):
            shutil.chown(shutil.move(self.home("dirac-wms") / login, self.home(name)), self.accounts[name])
        shell, log = self._start(name, ["bash", "-ec", self.localized(script)])
        assert shell.wait(PATIENCE_SECONDS) == 0, script + log.read_text()
        return log.read_text()

    def start_unit(self, unit):
        """A timer's service runs once, now."""
        name, service = "dirac-wms", unit.replace(".timer", ".service")
        file = self.folder / "etc/systemd/system" / service
        if service == "dirac-wms-agent.service":
            name, file = "pilots", ROOT / "agents" / service
        (command,) = re.findall(r"^ExecStart=(.*)", file.read_text(), re.M)
        for specifier, place in (("%h", "~"), ("%E", "~/.config"), ("%S", "~/.local/state")):
            command = command.replace(specifier, place)
        if unit == service:
            self.daemons.append(self._start(name, ["bash", "-c", f"exec {self.localized(command)}"])[0])
        else:
            self.run(name, command)

    def stop(self):
        """The agent goes first, or it could replace the pilots that are cancelled."""
        for daemon in reversed(self.daemons):
            daemon.kill()
            daemon.wait()
        self._slurm.run("scancel", "--user", self._slurm.user)
        until(lambda: not self._slurm.run("squeue", "-h"), "the pilots to leave")

    def _start(self, name, words):
        entry, home = pwd.getpwnam(self.accounts[name]), self.home(name)
        ids = {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": [], "umask": 0o022}
        env = {"PATH": f"{self._bin}:{os.defpath}", "HOME": str(home), **self._slurm.environment}
        log = self.folder / f"{len(list(self.folder.glob('*.log'))):02}-{name}.log"
        with log.open("ab") as sink:
            streams = {"stdin": subprocess.DEVNULL, "stdout": sink, "stderr": sink}
            return subprocess.Popen(words, cwd=home, env=env, **ids, **streams), log

    def _make(self, path, name):
        subprocess.run(["install", "-d", "-o", self.accounts[name], self.folder / path], check=True)
        return self.folder / path

    def _command(self, name, *words):
        (self._bin / name).write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
        (self._bin / name).chmod(0o755)


@pytest.fixture
def machines():
    with contextlib.ExitStack() as stack:
        slurm = stack.enter_context(real_system("slurm"))
        stack.enter_context(mapped_accounts())
        # Not the suite's, whose tables share one file: with a file for each, the server needs more rights.
        mariadb = MariaDB(memory_folder())
        stack.callback(mariadb.remove)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="wms-", dir="/srv")))
        folder.chmod(0o755)
        stack.enter_context(Cluster(folder))  # it shows the logs, and ends whatever a failed block left
        made = Machines(folder, slurm, mariadb)
        stack.callback(made.stop)
        yield made


def require_shown(shown, printed):
    """In that order. `...` is any text."""
    lines = iter(" ".join(line.split()) for line in printed.splitlines())
    for line in shown.splitlines():
        pattern = re.escape(" ".join(line.split())).replace(re.escape("..."), ".*")
        assert any(re.fullmatch(pattern, each) for each in lines), f"{line!r} in {printed}"


def test_the_guide_leads_from_an_empty_machine_to_a_restored_result(machines):
    steps = PAGE.read_text().partition("\n## As you grow")[0]
    printed = ""
    for is_set_off, kind, block in re.findall(r"^(> |)```(\w+)\n(.*?)^\1```", steps, re.M | re.S):
        if is_set_off:
            for unit in re.findall(r"systemctl .*--now (\S+)", block):
                machines.start_unit(unit)
        elif kind == "text":
            require_shown(machines.localized(block), printed)
        else:
            printed = machines.run(re.match(r"# ([\w-]+)@", block)[1], block)

    assert [daemon.poll() for daemon in machines.daemons] == [None, None]
    assert (machines.home("ana") / "1/std.out").read_text() == "Hello from job 1\n"
    assert not (machines.home("bob") / "1").exists()
    assert not list(machines.folder.glob("var/lib/dirac-wms/*.db"))
    assert len(list(machines.folder.glob("var/backups/dirac-wms/*/backup.json"))) == 2
    machines.run("ana", "test -e /etc/dirac-wms/server.yaml -a ! -r /etc/dirac-wms/server.yaml")
    # A background task that lacks a right would only say so in the log.
    logs = "".join(log.read_text() for log in machines.folder.glob("*.log"))
    assert re.findall(r".*(?:denied|no known site).*", logs) == []
