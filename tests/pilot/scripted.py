"""A server that speaks the pilots' protocol from memory, and a real pilot process to go with it."""

import base64
import hashlib
import io
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

from dirac_wms.agents.zipapp import pilot_command
from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.wire.messages import CALL_BYTES, KEY_HEADER
from dirac_wms.wire.sandbox import pack, unpack
from dirac_wms.wire.startup import LOG_PATH
from tests.support.needs import missing
from tests.wire.servers import Server

TOKEN = "the-pilots-token"
# Constants for a pilot whose jobs must wait for a slot, however slow the machine is.
PATIENT = {"attempts/slots.HAND_BACK_SECONDS": 600}


def until(condition):
    """The first true value of `condition()`. The deadline only keeps a broken test from hanging."""
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def written_pids(path, count):
    """Waits until payloads have written that many process ids to the file."""
    until(lambda: path.exists() and len(path.read_text().split()) == count)
    return [int(word) for word in path.read_text().split()]


def python39():
    found = os.environ.get("DIRAC_WMS_TEST_PYTHON39") or shutil.which("python3.9")
    check = [found, "-c", "import sys; assert sys.version_info[:2] == (3, 9)"]
    if not found or subprocess.run(check, capture_output=True).returncode:
        missing("Python 3.9", "put python3.9 on the PATH, or set DIRAC_WMS_TEST_PYTHON39")
    return found


def shell(script, **fields):
    return {"executable": "/bin/sh", "arguments": ["-c", script], **fields}


class ScriptedServer(Server):
    """`intercept(request)` may answer a request in the server's place, and then returns True."""

    def __init__(self, certificate=None):
        super().__init__(self._route, certificate)
        self.lock = threading.RLock()
        self.lease_seconds = 3
        self.max_sandbox_bytes = 10_000_000
        self.ahead = 0
        self.intercept = lambda request: False
        self.replies_to_drop = []  # each is asked of a call and its reply, and drops one
        self.waiting, self.open, self.peeks = [], {}, set()
        self.calls, self.reports, self.downloads = [], [], []
        self.store = {}
        self.logs, self.fetched = [], []
        self.retire = ""
        self.page_items = 4
        self.staged, self.offered = {}, {}  # by job: the items to stage in, and the files of its stage-out
        self.places = lambda job, file: [self.place(f"{job}-{file['sha256']}")]
        self._jobs = 0

    def add(self, fields, **more):
        with self.lock:
            self._jobs += 1
            job = {"job": self._jobs, "attempt": 1, "cores": 1, **fields, **more}
            if "items" in job:
                self.staged[job["job"]], job["stage_in"] = job.pop("items"), True
            self.waiting.append({**job, "key": f"key-{job['job']}"})
            return job["job"]

    def revoke(self, job, attempt=1):
        with self.lock:
            del self.open[job, attempt]

    def archive(self, path):
        sink = io.BytesIO()
        sha256, _ = pack([(path, path.name)], sink, 1 << 30)
        self.store[sha256] = sink.getvalue()
        return {"name": path.name, "sha256": sha256}

    def keep(self, data):
        self.store[sha256 := hashlib.sha256(data).hexdigest()] = data
        return sha256

    def publish(self, *files, role="site", attributes=(), expressions=()):
        """Each file is a name, a kind, the content and perhaps an attribute. Returns the manifest's hash."""
        listed = []
        for name, kind, content, *attribute in files:
            data = content.encode() if isinstance(content, str) else content
            facts = {"sha256": self.keep(data), "size": len(data), "attribute": "".join(attribute)}
            listed.append({"name": name, "kind": kind, **facts})
        values = {"attributes": dict(attributes), "expressions": dict(expressions)}
        return self.keep(json.dumps({"role": role, "files": listed, **values}).encode())

    def place(self, name, data=None, element="server"):
        """A place on this server. With no data, there is nothing there yet."""
        if data is not None:
            self.store[name] = data
        return {"element": element, "way": "server", "address": f"/data/{name}"}

    def told(self, job, event="ended", attempt=1):
        return [
            r for r in list(self.reports) if (r["job"], r["attempt"], r["event"]) == (job, attempt, event)
        ]

    def result(self, job, attempt=1):
        return until(lambda: self.told(job, attempt=attempt))[0]

    def run(self, fields, **more):
        return self.result(self.add(fields, **more))

    def file(self, report, kind="stdout"):
        file = report["files"][kind]
        return base64.b64decode(file["data"]) if "data" in file else self.store[file["sha256"]]

    def outputs(self, report, folder):
        """Unpacks the report's archive, and returns the names in it."""
        unpack(io.BytesIO(self.file(report, "output")), folder, 1 << 30)
        return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))

    def _route(self, request):
        request.data = request.body()
        if request.path == LOG_PATH:
            self.logs.append(json.loads(request.data)["text"])
            return request.answer(True)
        if "/pilot-files/" in request.path:
            return self._pilot_file(request, request.path.rpartition("/")[2])
        if self.intercept(request):
            return None
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return request.refuse(401, "not_authenticated")
        if request.path.startswith("/data/"):
            return self._data(request, request.path.removeprefix("/data/"))
        if "/stage-" in request.path:
            return self._stage(request, int(request.path.split("/")[4]), json.loads(request.data))
        if request.command == "POST":
            return self._sync(request, json.loads(request.data))
        _, _, _, _, job, attempt, *_, kind, sha256 = request.path.split("/")
        if request.headers[KEY_HEADER] != f"key-{job}":
            return request.refuse(403, "not_permitted")
        if request.command == "GET":
            self.downloads.append(sha256)
            return (
                request.answer(self.store[sha256])
                if sha256 in self.store
                else request.refuse(404, "not_found")
            )
        if kind == "output" and (int(job), int(attempt)) not in self.open:
            return request.refuse(409, "stale_attempt")
        if hashlib.sha256(request.data).hexdigest() != sha256:
            return request.refuse(400, "bad_input")
        self.store[sha256] = request.data
        return request.answer(True)

    def _pilot_file(self, request, sha256):
        self.fetched.append(sha256)
        return (
            request.answer(self.store[sha256]) if sha256 in self.store else request.refuse(404, "not_found")
        )

    def _data(self, request, name):
        if not request.headers[KEY_HEADER]:
            return request.refuse(403, "not_permitted")
        if request.command == "PUT":
            self.store[name] = request.data
            return request.answer(True)
        return request.answer(self.store[name]) if name in self.store else request.refuse(404, "not_found")

    def _stage(self, request, job, params):
        if request.headers[KEY_HEADER] != f"key-{job}":
            return request.refuse(403, "not_permitted")
        if request.path.endswith("/stage-out"):
            self.offered[job] = params["files"]
            return request.answer({"places": [self.places(job, file) for file in params["files"]]})
        items, end = self.staged[job], params["after"] + self.page_items
        return request.answer({"items": items[params["after"] : end], "next": end if end < len(items) else 0})

    def _sync(self, request, call):
        files = [file for report in call["reports"] for file in report.get("files", {}).values()]
        if sum(len(file.get("data", "")) for file in files) > CALL_BYTES:
            return request.refuse(413, "too_large")
        with self.lock:
            if self._is_overtaken(request, call):
                return request.hang_up()
            self.calls.append(call)
            for report in call["reports"]:
                self.reports.append(report)
                if report["event"] == "ended":
                    self.open.pop((report["job"], report["attempt"]), None)
                elif report["event"] == "log":
                    self.peeks.discard((report["job"], report["attempt"]))
        deadline = time.monotonic() + call.get("wait_seconds", 0)
        while not any((news := self._news(call)).values()) and time.monotonic() < deadline:
            if select.select([request.connection], [], [], 0.005)[0]:
                return request.hang_up()
        reply = {**news, "lease_seconds": self.lease_seconds, "max_sandbox_bytes": self.max_sandbox_bytes}
        if self.replies_to_drop and self.replies_to_drop[0](call, reply):
            del self.replies_to_drop[0]
            return request.refuse(504, "unavailable")
        return request.answer(reply)

    def _is_overtaken(self, request, call):
        """A held call that the pilot has abandoned may reach its thread here after the next call."""
        is_older = self.calls and call["sequence"] < self.calls[-1]["sequence"]
        return is_older and call.get("wait_seconds") and select.select([request.connection], [], [], 0)[0]

    def _news(self, call):
        holding = set(map(tuple, call["holding"]))
        known = set(map(tuple, call["stopping"])) | {
            (report["job"], report["attempt"]) for report in call["reports"] if report["event"] == "ended"
        }
        with self.lock:
            if "free" in call and call is self.calls[-1] and holding >= self.open.keys():
                room = call["free"]["cores"] + max(0, self.ahead - call["unstarted"])
                while self.waiting and (room := room - self.waiting[0]["cores"]) >= 0:
                    job = self.waiting.pop(0)
                    self.open[job["job"], job["attempt"]] = job
            return {
                "jobs": [job for key, job in self.open.items() if key not in holding],
                "stop": sorted(holding - self.open.keys() - known),
                "peek": sorted(self.peeks & holding),
                **({"retire": self.retire} if self.retire and "free" in call else {}),
            }


def altered(zipapp, folder, constants, prelude=""):
    """A copy that runs `prelude` first, and has other constants. They are named as in PATIENT."""
    with zipfile.ZipFile(zipapp) as archive:
        sources = {name: archive.read(name).decode() for name in archive.namelist()}
    sources["__main__.py"] = prelude + sources["__main__.py"]
    for constant, value in dict(constants).items():
        module, name = constant.split(".")
        path = f"dirac_wms/pilot/{module}.py"
        sources[path], count = re.subn(f"(?m)^{name} = .*", f"{name} = {value!r}", sources[path])
        assert count == 1, f"the pilot has no {constant}"
    with zipfile.ZipFile(folder / "altered.pyz", "w") as archive:
        for name, source in sources.items():
            archive.writestr(name, source)
    return folder / "altered.pyz"


class PilotProcess(subprocess.Popen):
    def __init__(
        self,
        zipapp,
        folder,
        server,
        python=sys.executable,
        environment=(),
        constants=(),
        skips=False,
        **settings,
    ):
        """With `skips`, its monotonic clock is ahead by as many seconds as a file has bytes."""
        self._skipped, prelude = folder / "skipped", ""
        if skips:
            self._skipped.touch()
            ahead = f"os.path.getsize({str(self._skipped)!r})"
            prelude = f"import os, time; time.monotonic = lambda real=time.monotonic: real() + {ahead}\n"
        if constants or skips:
            zipapp = altered(zipapp, folder, constants, prelude)
        self.scratch = folder / "scratch"
        self.log = folder / "pilot.log"
        defaults = {"url": server.url, "token": TOKEN, "cores": 2, "kill_grace_seconds": 0.2}
        defaults["trusted_owners"] = ["*"]
        PilotConfig(site="here", **defaults | {"scratch": str(self.scratch)} | settings).save(
            folder / "pilot.json"
        )
        inherited = {name: value for name, value in os.environ.items() if not name.upper().endswith("_PROXY")}
        with self.log.open("wb") as log:
            super().__init__(
                pilot_command(python, zipapp, folder / "pilot.json"),
                env=inherited | dict(environment),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def skip(self, seconds):
        """Moves its clock on, and wakes it to look at its timers."""
        os.truncate(self._skipped, self._skipped.stat().st_size + seconds)
        self.send_signal(signal.SIGCHLD)
