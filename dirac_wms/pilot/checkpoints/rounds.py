"""Takes a payload that makes checkpoints from each of its runs, called rounds, to the next."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
from typing import IO

from dirac_wms.pilot.checkpoints.archive import Archiver, spool
from dirac_wms.pilot.checkpoints.upload import Upload, checkpoint_path, verdict_of
from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.host.spawn import SHELL
from dirac_wms.pilot.payload.watchdog import Used
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.pilot.staging.input_sandbox import digest
from dirac_wms.pilot.staging.server_files import ConnectionPool, ServerFiles
from dirac_wms.wire.checkpoints import RESUME_PATH, Offer, Saved
from dirac_wms.wire.errors import ArchiveError, Refused, WireError
from dirac_wms.wire.messages import Assignment

log = logging.getLogger(__name__)

_MOST_REPEATS = 3
# Rounds may follow each other at once while there are few, and then at this pace, which spares the server.
_FREE_ROUNDS = 10
_ROUND_SECONDS = 1.0
# With the staged files, these decide what the payload computes. The server compares the input sandbox, since
# a mend can give the same files in another archive.
_PROGRAM = (
    *("executable", "arguments", "shell_arguments", "steps", "environment", "container", "checkpoint"),
    *("stdin", "stdout", "stderr", "unpack", "input_list", "outputs", "output_data"),
)


class Rounds:
    """The Prologue is a round of its own, so that it can't overwrite a checkpoint that was put back."""

    def __init__(self, job: Assignment, workspace: Workspace, connections: ConnectionPool) -> None:
        self.upload: Upload | None = None  # of the last checkpoint, until it has been waited for
        self._connections = connections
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
            raise verdict_of(error, "fetched") from None
        if not self._prologue:
            self._put_back(server_files)

    def after_round(self, used: Used, server_files: ServerFiles) -> None:
        """Begins to save a round's files, or after the Prologue puts the last checkpoint back. It blocks."""
        if self._prologue:
            self._prologue = []
            self._put_back(server_files)
            return
        self._count += 1
        if fault := self._workspace.unsavable_log():
            raise fault
        with contextlib.ExitStack() as unsent:
            file = unsent.enter_context(spool(self._workspace))
            archiver = Archiver(self._job, self._workspace, server_files.check)
            content = archiver.pack(self.total.plus(used), file, self._connections.terms.max_sandbox_bytes)
            if content not in self._contents:
                self.await_upload(server_files)
                self._contents.add(content)
                self._serial, self._repeats = self._serial + 1, 0
                seconds = round(self.used.plus(used).wall_seconds, 4)
                offer = Offer(
                    serial=self._serial, content=content, made_from=self._made_from, seconds=seconds
                )
                self.upload = Upload(self._job, file, offer, ServerFiles(self._connections, self._job))
                unsent.pop_all()
                return
        self._repeats += 1
        if self._repeats >= _MOST_REPEATS:
            message = f"No progress: {_MOST_REPEATS} checkpoints in a row had CheckpointFiles as saved before"
            raise Verdict("failed", message)

    def await_upload(self, server_files: ServerFiles) -> None:
        """It blocks."""
        if self.upload:
            self.upload.wait(server_files)
        self.upload = None

    def close(self) -> None:
        if self.upload:
            self.upload.cancel()
        self.upload = None
        if self._fetched:
            self._fetched.close()
        self._fetched = None

    def _fetch(self, saved: Saved, server_files: ServerFiles) -> bool:
        """False if it is damaged or gone, and then nothing of it is used."""
        self.close()
        file = self._fetched = spool(self._workspace)
        try:
            server_files.fetch(checkpoint_path(self._job, saved["sha256"]), file)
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
