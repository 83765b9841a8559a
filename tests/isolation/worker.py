"""A real pilot, on Python 3.9 and under an account that isn't root, with its scripted server."""

import os
import shutil
import subprocess
from pathlib import Path

from dirac_wms.agents.isolation import IsolationSettings
from dirac_wms.agents.zipapp import pilot_command
from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.pilot.host import procfs
from tests.pilot.scripted import TOKEN, shell, until
from tests.support.accounts import HOW, installed
from tests.support.needs import program


class Worker:
    """Payloads and the test meet in `meeting`. A sandbox is shown `home`, and must hide its secrets."""

    def __init__(
        self,
        accounts,
        server,
        method,
        isolation=(),
        override=(),
        before="",
        *,
        environment=(),
        python=None,
        zipapp=None,
        as_root=False,
        **settings,
    ):
        """`before` is shell text that root runs first, with mounts of its own. It may end in `$drop "$@"`."""
        program("bwrap", HOW)
        self.server, self.method = server, method
        self.home = accounts.new_folder()
        self.meeting = accounts.new_folder(mode=0o777)
        self.scratch = accounts.new_folder() / "dirac-wms-pilot"
        self.state = self.home / "state"
        self.settings_file, self.login = self.state / "pilot.json", self.home / ".config/dirac-wms/login"
        self.log = self.home / "pilot.log"
        given = {"method": method, "apptainer": "", "bind": [str(self.home)], **dict(isolation)}
        if method == "sudo":
            given["account_map"] = str(accounts.map_file)
        told = IsolationSettings(bind_writable=[str(self.meeting)], **given).for_pilot(self.state)
        defaults = {"url": server.url, "token": TOKEN, "cores": 2, "kill_grace_seconds": 0.2}
        defaults["trusted_owners"] = ["*"]
        defaults["scratch"] = str(self.scratch)
        self.config = PilotConfig(site="here", isolation=told | dict(override), **defaults | settings)
        self.state.mkdir(mode=0o700)
        self.config.save(self.settings_file)
        self.login.parent.mkdir(parents=True)
        self.login.touch(0o600)
        self.login.write_text(TOKEN)
        for path in (self.home, self.meeting, self.scratch.parent, *self.home.rglob("*")):
            shutil.chown(path, "root" if as_root else accounts.pilot)
        command = pilot_command(
            python or installed("python3.9"), zipapp or accounts.folder / "pilot.pyz", self.settings_file
        )
        entry, account = [], {} if as_root else accounts.become_pilot()
        if before:
            ids = "" if as_root else f"--reuid {account.pop('user')} --regid {account.pop('group')}"
            drop = f"setpriv {ids} --clear-groups"
            text = f'set -e; scratch={self.scratch.parent} drop="{drop}"; {before}; exec $drop "$@"'
            entry = ["unshare", "--mount", "sh", "-c", text, "sh"]
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [*entry, *command],
                env={"PATH": "/usr/bin:/bin", "HOME": str(self.home), **dict(environment)},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **account,
            )

    def add(self, job, **more):
        """`job` may be a shell script."""
        fields = shell(job) if isinstance(job, str) else job
        return self.server.add({"owner": "ana", "isolate": self.method != "none", **fields}, **more)

    def run(self, job, **more):
        try:
            return self.server.result(self.add(job, **more))
        finally:
            print(self.log.read_text()[-4000:])  # pytest shows this only for a test that failed

    def says(self, job, **more):
        report = self.run(job, **more)
        assert report["outcome"] == "succeeded", (report, self.errors(report))
        return self.server.file(report).decode() if "stdout" in report.get("files", {}) else ""

    def errors(self, report):
        return self.server.file(report, "stderr").decode() if "stderr" in report.get("files", {}) else ""

    def leftovers(self, report):
        """A sandbox keeps its folders, empty, for the next job."""
        try:
            return [*self.scratch.glob(f"{report['job']}.*"), *self.scratch.glob("sandbox-*/[ol]*/*/*")]
        except FileNotFoundError:
            return True

    def node(self):
        return until(lambda: self.server.calls)[0]["node"]["attributes"]

    def leave(self):
        self.process.terminate()
        self.process.wait()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()
        until(lambda: not self.scratch.exists())


class Sleepers:
    """Processes that are known by their command line, since a sandbox has its own process ids."""

    def __init__(self):
        self._seconds = f"600.{int.from_bytes(os.urandom(6))}"
        self.command = f"sleep {self._seconds}"

    @property
    def stubborn(self):
        """Three that ignore TERM and hold stdout open. One has shed its session, parent and environment."""
        return f"trap '' TERM; {self.command} & (cd /; setsid env -i {self.command} &); exec {self.command}"

    def alive(self):
        pids = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
        return [pid for pid in pids if procfs.arguments(pid) == ["sleep", self._seconds]]

    def await_(self, count):
        return until(lambda: len(found := self.alive()) == count and found)
