"""Takes a payload that makes checkpoints from each of its runs, called rounds, to the next."""

from __future__ import annotations

import hashlib
import json
import logging
from typing import IO
from urllib.parse import urlencode

from dirac_wms.pilot.checkpoints.archive import Archiver, spool
from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.host.spawn import SHELL
from dirac_wms.pilot.payload.watchdog import Used
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.pilot.staging.input_sandbox import digest
from dirac_wms.pilot.staging.server_files import ServerFiles
from dirac_wms.wire.checkpoints import CHECKPOINT_PATH, RESUME_PATH, Offer, Saved
from dirac_wms.wire.errors import ArchiveError, Refused, StorageDown, WireError
from dirac_wms.wire.messages import Assignment

log = logging.getLogger(__name__)

_MOST_REPEATS = 3
# Rounds may follow each other at once while there are few, and then at this pace, which spares the server.
_FREE_ROUNDS = 10
_ROUND_SECONDS = 1.0
# With the staged files, these decide what the payload computes.
_PROGRAM = (
    *("executable", "arguments", "shell_arguments", "steps", "environment", "container", "checkpoint"),
    *("stdin", "stdout", "stderr", "inputs", "unpack", "input_list", "outputs", "output_data"),
)


class Rounds:
    """The Prologue is a round of its own, so that it can't overwrite a checkpoint that was put back."""

    def __init__(self, job: Assignment, workspace: Workspace) -> None:
        self.used = Used()  # by this attempt's rounds before the present one
        self.peak_mb = 0.0
        self._job = job
        self._workspace = workspace
        self._inherited = Used()
        self._prologue = [step for step in job.get("steps", ()) if step["name"] == "Prologue"]
        self._made_from = ""
        self._fetched: IO[bytes] | None = None  # until it is put back
        self._serial = 0
        self._contents: set[str] = set()
        self._repeats = 0
        self._count = 0

    @property
    def total(self) -> Used:
        """What counts against the job's limits already."""
        return self._inherited.plus(self.used)

    @property
    def in_prologue(self) -> bool:
        return bool(self._prologue)

    def job(self) -> Assignment:
        """What the next round runs."""
        job = self._job.copy()
        job["checkpoint"] = {**job["checkpoint"], "is_one_round": True}
        steps = [step for step in job.pop("steps", ()) if step["name"] != "Prologue"]
        if self._prologue:
            job.update({"executable": SHELL, "shipped": False, "arguments": ["-c", ":"], "stdin": ""})
            job.update({"steps": self._prologue, "shell_arguments": ""})
            if steps:
                # The logs are opened for this round, and later steps will wait for them.
                self._workspace.await_logs()
        elif steps or job.get("shell_arguments"):
            # A plain shell would end at TERM, and the program would then have no time to save.
            job["steps"] = steps
        return job

    def count(self, used: Used, peak_mb: float) -> None:
        """A round that has ended, as the next one starts."""
        self.used, self.peak_mb = self.used.plus(used), max(self.peak_mb, peak_mb)

    def pause_seconds(self, age_seconds: float) -> float:
        """Before the next round of an attempt that is so old."""
        return max(0.0, (self._count - _FREE_ROUNDS) * _ROUND_SECONDS - age_seconds)

    def resume(self, server_files: ServerFiles, staged: list[tuple[str, str]]) -> None:
        """Fetches the last checkpoint. `staged` has the path and checksum of each staged file. It blocks."""
        program = [self._job.get(name) for name in _PROGRAM]
        text = json.dumps([program, sorted(staged)], sort_keys=True)
        self._made_from, damaged = hashlib.sha256(text.encode()).hexdigest(), ""
        try:
            while saved := server_files.call(RESUME_PATH, {"made_from": self._made_from, "damaged": damaged}):
                if self._fetch(saved, server_files):
                    break
                damaged = saved["sha256"]
        except WireError as error:
            raise _verdict(error, "fetched") from None
        if not self._prologue:
            self._put_back(server_files)

    def after_round(self, used: Used, server_files: ServerFiles, limit_bytes: int) -> None:
        """Saves what a round has left, or after the Prologue puts the last checkpoint back. It blocks."""
        if self._prologue:
            self._prologue = []
            self._put_back(server_files)
            return
        self._count += 1
        if fault := self._workspace.unsavable_log():
            raise fault
        with spool(self._workspace) as file:
            archiver = Archiver(self._job, self._workspace, server_files.check)
            content = archiver.pack(self.total.plus(used), file, limit_bytes)
            if content not in self._contents:
                self._repeats = 0
                self._send(file, content, self.used.plus(used).wall_seconds, server_files)
                return
        self._repeats += 1
        if self._repeats >= _MOST_REPEATS:
            message = f"No progress: {_MOST_REPEATS} checkpoints in a row had CheckpointFiles as saved before"
            raise Verdict("failed", message)

    def close(self) -> None:
        if self._fetched:
            self._fetched.close()
        self._fetched = None

    def _path(self, sha256: str) -> str:
        return CHECKPOINT_PATH.format(job=self._job["job"], attempt=self._job["attempt"], sha256=sha256)

    def _fetch(self, saved: Saved, server_files: ServerFiles) -> bool:
        """False if it is damaged or gone, and then nothing of it is used."""
        self.close()
        file = self._fetched = spool(self._workspace)
        try:
            server_files.fetch(self._path(saved["sha256"]), file)
            if digest(file) != saved["sha256"]:
                raise ArchiveError("its checksum is wrong")
            head = Archiver(self._job, self._workspace, server_files.check).read_head(file)
        except (ArchiveError, Refused) as error:
            if isinstance(error, Refused) and error.status != 404:
                raise
            log.warning("Job %d: a checkpoint can't be used: %s", self._job["job"], error)
            self.close()
            return False
        self._inherited, self._workspace.earlier_logs = head
        self._serial, self._contents = saved["serial"], {saved["content"]}
        return True

    def _put_back(self, server_files: ServerFiles) -> None:
        if self._fetched:
            Archiver(self._job, self._workspace, server_files.check).restore(self._fetched)
        self.close()

    def _send(self, file: IO[bytes], content: str, seconds: float, server_files: ServerFiles) -> None:
        self._serial += 1
        offer: Offer = {
            "serial": self._serial,
            "content": content,
            "made_from": self._made_from,
            "seconds": round(seconds, 4),
        }
        size = file.tell()
        try:
            server_files.send(f"{self._path(digest(file))}?{urlencode(offer)}", file, size)
        except StorageDown as error:
            # The work is still here, and the next checkpoint holds it too.
            log.warning("Job %d: a checkpoint can't be saved: %s", self._job["job"], error)
        except WireError as error:
            raise _verdict(error, "saved") from None
        self._contents.add(content)


def _verdict(error: WireError, doing: str) -> Verdict:
    if isinstance(error, Refused) and error.code == "stale_attempt":
        return Verdict.stopped()
    message = f"The checkpoint can't be {doing}: {error}"
    return Verdict("unavailable" if isinstance(error, StorageDown) else "lost", message)
