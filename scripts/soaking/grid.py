"""A database, servers and sites, each on a host of its own."""

import contextlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import dirac_wms
from dirac_wms.client import Client
from dirac_wms.wire.endpoint import Endpoint
from scripts.soaking import checker
from scripts.soaking.machines import HUB, TOP, Daemon, Disk, Host, run, within

SITES = ("north", "south", "west")
SLOTS = 4
START_SECONDS = 120
_WMS = [sys.executable, "-m", "dirac_wms"]
_FENCE = "return job.state in LEASED and (job.attempts == number or is_second(job, number))"


def unfenced_copy() -> Path:
    """A copy of the package that takes any attempt's word for that of the job's open attempt."""
    package = shutil.copytree(Path(dirac_wms.__file__).parent, TOP / "unfenced/dirac_wms")
    source = package / "services/jobdb/attempts.py"
    if source.read_text().count(_FENCE) != 1:
        raise RuntimeError(f"services/jobdb/attempts.py no longer has `{_FENCE}`")
    source.write_text(source.read_text().replace(_FENCE, "return job.state in LEASED"))
    return package.parent


class Site:
    def __init__(self, name: str, number: int, env: dict[str, str]) -> None:
        self.name, self.host, self.disk = name, Host(name, number), Disk(name, 128)
        words = ["agent", "--site", name, "--slots", SLOTS, "--state", self.disk.path / "agent"]
        words += ["--set", f"ces.0.scratch={self.disk.path}/scratch", "--trust", "ana"]
        self.agent = Daemon(f"agent-{name}", [*self.host.prefix, *_WMS, *words], env)

    def pilot(self) -> int:
        """Its process id, or 0. A pilot leads its session, unlike its guardian."""
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                line, pid = (entry / "cmdline").read_text(), int(entry.name)
                if f".pyz\0{self.disk.path}/" in line and os.getsid(pid) == pid:
                    return pid
        return 0


class Grid:
    def __init__(self, on_mariadb: bool, lease_seconds: float, package_folder: Path | None) -> None:
        """MariaDB gets two servers, and SQLite one."""
        self.lease_seconds = lease_seconds
        self.disk = Disk("central", 1024)
        self._env = {
            "PATH": os.environ["PATH"],
            "HOME": str(TOP),
            "TMPDIR": str(TOP),
            "PYTHONPATH": str(package_folder or Path(dirac_wms.__file__).parents[1]),
        }
        self._first = self.disk.path / "server1"
        self.urls = [f"sqlite:///{self._first}/{name}.db" for name in ("jobs", "provenance")]
        self.mariadb = self._start_mariadb() if on_mariadb else None
        hosts = [Host(f"server{n}", 10 + n) for n in range(1, 3 if on_mariadb else 2)]
        public_url = ",".join(f"https://{host.address}:8642" for host in hosts)
        self.servers = {host: self._start_server(host, public_url) for host in hosts}
        self._operator = Endpoint.from_login_string((self._first / "operator.login").read_text())
        with self.client() as operator:
            self.user_token = operator.create_token("ana")
            tokens = [operator.create_token(name, role="agent", sites=[name]) for name in SITES]
        env = self._env | {"DIRAC_WMS_URL": public_url, "DIRAC_WMS_FINGERPRINT": self._operator.fingerprint}
        self.sites = [
            Site(name, 21 + n, env | {"DIRAC_WMS_TOKEN": tokens[n]}) for n, name in enumerate(SITES)
        ]

    @property
    def daemons(self) -> list[Daemon]:
        return [*filter(None, [self.mariadb]), *self.servers.values(), *(site.agent for site in self.sites)]

    def client(self, token: str = "") -> Client:
        return Client(self._operator.url, token or self._operator.token, self._operator.fingerprint)

    def ask(self, statement: str) -> list[Any] | None:
        """From the Job DB, or None while that is down."""
        try:
            return checker.query(self.urls[0], statement)
        except checker.DATABASE_ERRORS:
            return None

    def _start_mariadb(self) -> Daemon:
        options = ["--no-defaults", f"--datadir={self.disk.path}/mariadb", "--user=root", f"--tmpdir={TOP}"]
        options += ["--innodb-log-file-size=16M", "--skip-name-resolve"]
        run("mariadb-install-db", *options, "--skip-test-db")
        (TOP / "init.sql").write_text(
            "CREATE DATABASE IF NOT EXISTS jobs;\nCREATE DATABASE IF NOT EXISTS provenance;\n"
            "GRANT ALL ON *.* TO wms@'10.77.0.%' IDENTIFIED BY 'wms';\n"
        )
        options += [f"--bind-address={HUB}", f"--socket={TOP}/mariadb.socket", f"--init-file={TOP}/init.sql"]
        self.urls = [f"mysql+pymysql://wms:wms@{HUB}/{name}" for name in ("jobs", "provenance")]
        daemon = Daemon("mariadb", ["mariadbd", *options], self._env)
        _await_start(daemon, lambda: self.ask("SELECT 1"))
        return daemon

    def _start_server(self, host: Host, public_url: str) -> Daemon:
        state = self.disk.path / host.name
        settings = {
            "public_url": public_url,
            "lease_seconds": self.lease_seconds,
            "retry_backoff_seconds": 0.1,
            "poll_seconds": 0.3,
            "archive_after_seconds": 1,
            "quarantine_seconds": 1,
            "campaign_failure_limit": 0,
        }
        if self.mariadb:
            settings |= {"database_url": self.urls[0], "provenance_url": self.urls[1]}
            settings |= {
                "shared_folder": self.disk.path / "shared",
                "duty_lease_seconds": self.lease_seconds / 2,
            }
        words = ["serve", "--state", state, "--listen", f"{host.address}:8642"]
        words += [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]
        daemon = Daemon(host.name, [*host.prefix, *_WMS, *words], self._env)
        _await_start(daemon, (state / "url").exists)
        return daemon


def _await_start(daemon: Daemon, is_up: Any) -> None:
    if not within(START_SECONDS, lambda: daemon.exits or is_up()) or daemon.exits:
        raise RuntimeError(f"{daemon.name} did not start:\n{daemon.log.read_text()[-2000:]}")
