"""Real `serve`, `agent` and client processes, in one folder and on loopback.

cluster.start_server("lease_seconds=2")
cluster.start_agent(slots=2)
job = cluster.submit('Executable = "/bin/true";')
cluster.cli("wait", job)
"""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from dirac_wms.client import Client
from dirac_wms.core.errors import NotFound
from dirac_wms.wire.endpoint import Endpoint
from tests.support.needs import port_holder

COMMAND = [sys.executable, "-m", "dirac_wms"]
PATIENCE_SECONDS = 90


def until(condition, what):
    """The first true value of `condition()`. The deadline only keeps a broken test from hanging."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def setting(name, value):
    """A list or a mapping, in the form that `start_server` and `--set` take."""
    return f"{name}={json.dumps(value)}"


def file_sizes(folder):
    """By path. Unlike `rglob`, it bears files and folders that are being removed."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                sizes[path] = path.stat().st_size
    return sizes


def copy_code(source, target):
    """Without the half-written bytecode of other processes, which is renamed at any moment."""
    return shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.pyc.*"))


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


class Cluster:
    """Commands run in `work`, as the operator, with a home and a temporary folder of their own."""

    def __init__(self, folder, database_url=None, host="127.0.0.1"):
        self.host = host
        self.folder = Path(folder)
        self.database_url = database_url
        self.state, self.work, self.home, self.tmp = (
            self.folder / n for n in ("state", "work", "home", "tmp")
        )
        for path in (self.work, self.home, self.tmp):
            path.mkdir(parents=True)
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("DIRAC_WMS_", "XDG_")) and not name.upper().endswith("_PROXY")
        }
        self.env = {**inherited, "HOME": str(self.home), "TMPDIR": str(self.tmp)}
        self.server = self.endpoint = self.client = None
        self._settings = ()
        self._children = []
        self._port_holders = []
        self._numbers = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def start_server(self, *settings):
        """After a stop it comes back on the same port, and with the same settings unless some are given."""
        self._settings = settings or self._settings
        listen = f"{self.host}:{self.endpoint.port if self.endpoint else self.new_port()}"
        options = [word for item in ("retry_backoff_seconds=0", *self._settings) for word in ("--set", item)]
        if self.database_url:
            options += ["--db", self.database_url]
        url = self.state / "url"
        url.unlink(missing_ok=True)
        self.server = self.spawn("serve", "--state", self.state, "--listen", listen, *options)
        until(lambda: url.exists() or self.server.poll() is not None, "the server to listen")
        assert self.server.poll() is None, self.logs()
        if not self.endpoint:
            login = (self.state / "operator.login").read_text()
            self.endpoint = Endpoint.from_login_string(login)
            self.client = Client.from_login(login)
            self.env |= {
                "DIRAC_WMS_URL": self.endpoint.url,
                "DIRAC_WMS_TOKEN": self.endpoint.token,
                "DIRAC_WMS_FINGERPRINT": self.endpoint.fingerprint,
            }
        return self.server

    def new_port(self):
        """Nobody else can take it while its server is down."""
        self._port_holders.append(port_holder(self.host))
        return self._port_holders[-1].getsockname()[1]

    def stop_server(self, how=signal.SIGTERM):
        self.server.send_signal(how)
        return self.server.wait(PATIENCE_SECONDS)

    def start_agent(self, *options, slots=2, site="here", env=None, trust="*"):
        """Payloads meet the test in its folders, so none is confined unless `trust` is None or an owner."""
        state = self.folder / f"agent-{site}"
        options = (*options, "--trust", trust) if trust else options
        return self.spawn("agent", "--site", site, "--slots", slots, "--state", state, *options, env=env)

    def start_two_sites(self, *settings, **agent):
        """A server, and the sites north and south, each close to a folder element `SITE-disk` in `folder`."""
        sites = ("north", "south")
        elements = [{"name": f"{site}-disk", "url": f"{self.folder}/{site}-disk"} for site in sites]
        for element in elements:
            os.mkdir(element["url"])
        self.start_server(setting("storage_elements", elements), *settings)
        for site in sites:
            self.start_agent("--set", f"ces.0.storage_elements={site}-disk", site=site, **agent)
        until(lambda: len(self.client.sites()) == len(sites), "the agents to register")

    def spawn(self, *words, env=None, **options):
        """Starts a command. Its output goes to a log, unless `options` for Popen say otherwise."""
        with (self.folder / f"{next(self._numbers)}-{words[0]}.log").open("wb") as log:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "cwd": self.work}
            child = subprocess.Popen(
                [*COMMAND, *map(str, words)], env=self._environment(env), **defaults | options
            )
        self._children.append(child)
        return child

    def cli(self, *words, code=0, env=None, stdin="", cwd=None):
        """Runs a command to its end, which must be that exit code and no traceback."""
        result = subprocess.run(
            [*COMMAND, *map(str, words)],
            env=self._environment(env),
            cwd=cwd or self.work,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert result.returncode == code, f"{words}: {result.returncode}\n{result.stdout}{result.stderr}"
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def json(self, *words, **options):
        return json.loads(self.cli(*words, "--json", **options).stdout)

    def write(self, name, text):
        """A file in `work`, which is executable if it starts with `#!`."""
        path = self.work / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if text.startswith("#!"):
            path.chmod(0o755)
        return path

    def script_job(self, script, attributes=""):
        """A JDL file that runs this shell script."""
        name = f"job{next(self._numbers)}"
        self.write(f"{name}.sh", f"#!/bin/sh\n{script}\n")
        return self.write(f"{name}.jdl", f'Executable = "{name}.sh";\n{attributes}\n')

    def submit(self, jdl, *options, env=None):
        """Submits a JDL file or JDL text, and returns the job's id."""
        path = jdl if isinstance(jdl, Path) else self.write(f"job{next(self._numbers)}.jdl", jdl)
        return self.json("submit", path, *options, env=env)[0]["JobID"]

    def job(self, job):
        return self.client.status(job)[0]

    def subjobs(self, parent):
        """Their records in order, with the merge jobs last."""
        return self.client.jobs(parent=parent, limit=1_000_000)[::-1]

    def put(self, name, text, element=""):
        """Stores a catalogue file, and returns its record."""
        return self.client.put_data(self.write(f"put{next(self._numbers)}", text), name, element=element)[0]

    def replicas(self, name):
        """A catalogue file's replicas, by storage element."""
        return {replica["Element"]: replica for replica in next(self.client.list_data(name))["Replicas"]}

    def await_reason(self, job, text):
        return until(
            lambda: text in (found := self.job(job))["MinorStatus"] and found, f"job {job} to say {text!r}"
        )

    def await_state(self, job, state):
        return until(
            lambda: (found := self.job(job))["Status"] == state and found, f"job {job} to be {state}"
        )

    def await_pilot_log(self, pilot, text):
        """A pilot sends its log beside its other calls, so it may come after them."""

        def has_come():
            with suppress(NotFound):
                return text in self.client.session.call("getPilotLog", id=pilot)["Text"]

        until(has_come, f"pilot {pilot} to log {text!r}")

    def await_file(self, name):
        """The text of a file in `work`, once a payload has written a whole line to it."""
        path = self.work / name
        return until(lambda: path.exists() and (text := path.read_text()).endswith("\n") and text, name)

    def output(self, job, name="std.out"):
        self.cli("output", job)
        return (self.work / str(job) / name).read_text()

    def processes(self):
        """By id, the command line of each live process that this cluster started, directly or not."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if f"={self.folder}/".encode() in (entry / "environ").read_bytes():
                    found[int(entry.name)] = (entry / "cmdline").read_text(errors="replace").split("\0")
        return found

    def pilots(self):
        """A pilot leads its session, unlike the guardian that has the same command line."""
        leaders = []
        for pid, words in self.processes().items():
            with suppress(ProcessLookupError):
                if any(word.endswith(".pyz") for word in words) and os.getsid(pid) == pid:
                    leaders.append(pid)
        return leaders

    def logs(self, whole=False):
        """The end of each. A pilot's may be removed at any time."""
        found = []
        for path in sorted(path for path in file_sizes(self.folder) if path.suffix == ".log"):
            with suppress(FileNotFoundError):
                text = path.read_text(errors="replace")
                found.append(f"--- {path.relative_to(self.folder)}\n{text if whole else text[-4000:]}")
        return "\n".join(found)

    def close(self):
        if self.client:
            self.client.close()
        # pytest shows this only for a test that failed.
        print(self.logs())
        for child in self._children:
            child.kill()
            child.wait()
        self.kill_all()
        for holder in self._port_holders:
            holder.close()

    def kill_all(self):
        until(lambda: not self._kill_descendants(), "every process to end")

    def _kill_descendants(self):
        found = self.processes()
        # Stopped first, so that none of them can react to another's death.
        for how in (signal.SIGSTOP, signal.SIGKILL):
            for pid in found:
                with suppress(ProcessLookupError):
                    os.kill(pid, how)
        return found

    def _environment(self, changes):
        """A value of None removes the variable."""
        return {name: str(value) for name, value in (self.env | (changes or {})).items() if value is not None}
