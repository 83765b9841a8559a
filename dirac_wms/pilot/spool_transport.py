"""Direct mode: answers the pilot's calls from an attempt's folder in the spool, with no network or agent."""

from __future__ import annotations

import contextlib
import json
import math
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, cast

from dirac_wms.pilot.common import spool
from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.wire.errors import Unreachable, WireError
from dirac_wms.wire.live import Orders, Word
from dirac_wms.wire.messages import Node, SyncReply, SyncRequest
from dirac_wms.wire.staging import NewFile

_CHUNK_BYTES = 256 * 1024
# Each poll costs the file server something, so a job that has run for long polls less often.
_FIRST_POLL_SECONDS = 0.2
_LONGEST_POLL_SECONDS = 2.0
_BEAT_SECONDS = 15.0
# The agent renews the real lease. This one only has to outlast a held call.
_LEASE_SECONDS = 3600.0
_NODE_FACTS = ("Model", "CPU", "Platform", "Isolation", "IsolationFault")
# What srun, mpirun and their like need to find the job's other nodes.
_ALLOCATION = ("SLURM_", "PBS_", "LSB_", "LSF_", "LOADL_", "SGE_", "PE_", "NSLOTS", "NHOSTS", "JOB_ID")


class SpoolServer:
    """Plays the server's part for one attempt. The constructor claims the attempt, or raises."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.out = f"{folder}/{spool.OUT}"
        self._order: spool.Order = json.loads(Path(folder, spool.ORDER).read_bytes())
        self.config = PilotConfig(**self._order["config"])
        try:
            Path(self.out, spool.CLAIM).touch(exist_ok=False)
        except FileExistsError:
            raise ValueError("the batch system has run this job before") from None
        job = self._order["job"]
        if job.get("node_groups"):
            given = {name: value for name, value in os.environ.items() if name.startswith(_ALLOCATION)}
            job["environment"] = {**given, **job.get("environment", {})}
        self._id = (job["job"], job["attempt"])
        self._node: Node | None = None
        self._ended = False
        self._seen = {spool.PEEK: b"", spool.WISHES: b""}
        self._no_word: Word = {"job": job["job"], "attempt": job["attempt"]}
        self._word = self._no_word
        self.wants_usage = False
        self.began_at = self._beat_at = time.monotonic()

    def accept(self, request: SyncRequest) -> None:
        if node := request.get("node"):
            # The job is matched already, so what scripts advertise, which may be long, decides nothing.
            facts = {name: value for name, value in node["attributes"].items() if name in _NODE_FACTS}
            self._node = {"host": node["host"], "total": node["total"], "attributes": facts}
        # Before the reports, so that an agent which sees the last of them can see the last status too.
        word = next(iter(request.get("live", {}).get("words", ())), self._no_word)
        if word != self._word and (word is not self._no_word or not self._ended):
            self._tell(spool.WORD, word)
            self._word = word
        for usage in request.get("usage", ()):
            self._tell(spool.USAGE, usage)
        for report in request["reports"]:
            name = spool.LOG if report["event"] == "log" else spool.REPORT
            spool.publish(f"{self.out}/{name}", json.dumps({**report, "node": self._node}).encode())
            self._ended = self._ended or report["event"] == "ended"
        if self._ended:
            with contextlib.suppress(OSError):
                os.unlink(f"{self.out}/{spool.BEAT}")

    def answer(self, request: SyncRequest) -> SyncReply:
        reply: SyncReply = {
            "jobs": [],
            "stop": [],
            "peek": [],
            "lease_seconds": _LEASE_SECONDS,
            "max_sandbox_bytes": self._order["max_sandbox_bytes"],
        }
        if self._ended:
            reply["retire"] = "The job has ended"
            if telling := self._word.get("telling"):
                # The spool has it, and the batch job must not wait for an agent that may be away.
                job, attempt = self._id
                heard: Orders = {"job": job, "attempt": attempt, "suspended": False, "windows": []}
                reply["live"] = {"orders": [{**heard, "heard": telling["serial"]}]}
            return reply
        self._beat()
        if not request["holding"]:
            reply["jobs"] = [self._order["job"]]
        elif content := self._read_if_changed(spool.WISHES):
            wishes: spool.Wishes = json.loads(content)
            self.wants_usage = wishes.get("usage", False)
            reply["live"] = {"orders": [wishes["orders"]] if "orders" in wishes else []}
        if self.wants_usage:
            reply["wants_usage"] = True
        if not request.get("stopping") and os.path.exists(f"{self.folder}/{spool.STOP}"):
            reply["stop"] = [self._id]
        if self._read_if_changed(spool.PEEK):
            reply["peek"] = [self._id]
        return reply

    def _read_if_changed(self, name: str) -> bytes:
        """What that file of the agent's holds, if it has changed."""
        try:
            content = Path(self.folder, name).read_bytes()
        except FileNotFoundError:
            return b""
        before, self._seen[name] = self._seen[name], content
        return b"" if content == before else content

    def _tell(self, name: str, content: Mapping[str, object]) -> None:
        spool.publish(f"{self.out}/{name}", json.dumps(content).encode())

    def _beat(self) -> None:
        if time.monotonic() >= self._beat_at:
            self._beat_at = time.monotonic() + _BEAT_SECONDS
            # A full spool must not keep `stop` from being seen.
            with contextlib.suppress(OSError):
                spool.publish(f"{self.out}/{spool.BEAT}", os.urandom(8))


class SpoolTransport:
    """A `Line`. The link repeats a call that fails, so reports outlast a file server's outage."""

    def __init__(self, server: SpoolServer) -> None:
        self._server = server
        self._aborted = threading.Event()

    def call(self, operation: str, params: Mapping[str, object], timeout: float, /) -> SyncReply:
        request = cast("SyncRequest", params)
        self._server.accept(request)
        # Usage is as old as the call that brought it.
        longest = _BEAT_SECONDS if self._server.wants_usage else math.inf
        deadline = time.monotonic() + min(longest, request.get("wait_seconds", 0))
        while True:
            reply, now = self._server.answer(request), time.monotonic()
            if any(map(reply.get, ("jobs", "stop", "peek", "retire", "live"))) or now >= deadline:
                return reply
            pause = min(_LONGEST_POLL_SECONDS, _FIRST_POLL_SECONDS + (now - self._server.began_at) / 100)
            self._aborted.wait(pause)
            self._check()

    def post(self, path: str, params: Mapping[str, object], headers: Mapping[str, str], /) -> Any:
        if "files" in params:
            count = len(cast("list[NewFile]", params["files"]))
            return {"places": [[spool.place(spool.DATA.format(number))] for number in range(count)]}
        with self._open(spool.PAGE.format(params["after"])) as file:
            return json.load(file)

    def upload(self, path: str, file: IO[bytes], size: int, headers: Mapping[str, str], /) -> None:
        """`path` is a place's address, or the route that ends with a kind of file and its hash."""
        name = spool.UPLOAD.format(path.split("/")[-2]) if "/" in path else path
        file.seek(0)
        with spool.publishing(f"{self._server.out}/{name}") as copy:
            while size and (chunk := file.read(min(size, _CHUNK_BYTES))):
                self._check()
                copy.write(chunk)
                size -= len(chunk)

    def download(self, path: str, sink: IO[bytes], headers: Mapping[str, str], /) -> None:
        """`path` is a place's address, or the route that ends with a sandbox's hash."""
        with self._open(spool.SANDBOX.format(os.path.basename(path)) if "/" in path else path) as file:
            while chunk := file.read(_CHUNK_BYTES):
                self._check()
                sink.write(chunk)

    def abort(self) -> None:
        self._aborted.set()

    def close(self) -> None:
        self._aborted.clear()

    def _check(self) -> None:
        if self._aborted.is_set():
            raise Unreachable("it was interrupted")

    def _open(self, name: str) -> IO[bytes]:
        try:
            return open(f"{self._server.folder}/{name}", "rb")
        except OSError as error:
            raise WireError(f"the spool can't be read: {error.strerror}") from None
