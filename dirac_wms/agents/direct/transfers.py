"""Moves an attempt's files between the spool and the server or the storage elements. It blocks."""

import contextlib
import errno
import json
import os
import signal
import subprocess
from pathlib import Path

from dirac_wms.agents.direct.attempts import Entry
from dirac_wms.agents.direct.folder import Folder
from dirac_wms.agents.direct.reports import plain
from dirac_wms.agents.pilot_files import SpooledFiles
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.limits import MB
from dirac_wms.pilot.common import spool
from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.pilot.common.confinement import SANDBOX_METHODS
from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.host.procfs import MARKER
from dirac_wms.pilot.payload.command import Command
from dirac_wms.pilot.staging.copy_commands import Copier
from dirac_wms.pilot.staging.input_sandbox import digest, fetch_archive, unfetched
from dirac_wms.pilot.staging.server_files import ServerFiles
from dirac_wms.pilot.staging.stage_in import Fetcher
from dirac_wms.pilot.staging.stage_out import stage_out
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Refused, WireError
from dirac_wms.wire.messages import FileKind, Report, output_limit
from dirac_wms.wire.staging import StagedInput
from dirac_wms.wire.transport import Connection
from dirac_wms.wire.trust import EVERYBODY

_PAGE_ITEMS = 1000
_CALL_SECONDS = 30.0
# The server applies its own limit, but only after the agent has read the file to hash it.
_DATA_BYTES = 1024 * 1024 * MB


class Transfers:
    def __init__(
        self, settings: CeSettings, site: str, zipapp: bytes, agent: Endpoint | None = None, *private: Path
    ) -> None:
        """`agent` fetches the pilots' start-up files. `private` are folders that no sandbox may show."""
        self._agent = agent
        self._start_files = SpooledFiles(site, settings)
        self._private = private
        self._settings = settings
        self._site = site
        self._zipapp = zipapp
        self._copier = Copier(_Run, settings.copy_commands)

    def fill(self, entry: Entry, server_files: ServerFiles, trial: bool = False) -> None:
        """Makes the folder, with all that the batch job needs. Raises a Verdict or an OSError."""
        folder, job = entry.folder, entry.record.job
        folder.create(entry.record.account)
        folder.put(spool.ZIPAPP, self._zipapp)
        manifests = self._put_start_files(folder)
        for item in job.get("inputs", ()):
            path = folder.path / spool.SANDBOX.format(item["sha256"])
            try:
                fetch_archive(item["sha256"], path, server_files)
            except WireError as error:
                raise unfetched(item["name"], error) from None
            path.chmod(0o644)
        if job.get("stage_in"):
            fetcher = Fetcher(str(folder.path), server_files, self._copier, "merge" in job)
            entry.faults = fetcher.faults
            pages = _Pages(folder, fetcher.arrival)
            fetcher.run(pages.add)
            pages.turn(last=True)
        folder.put(spool.ORDER, json.dumps(self._order(entry, manifests, trial)).encode())

    def deliver(self, entry: Entry, report: Report, server_files: ServerFiles) -> None:
        """Sends the files that a last report names, and makes it say what became of them."""
        server_files.protect(report.get("wall_seconds", 0.0))
        for kind, file in list(report.get("files", {}).items()):
            if "data" not in file:
                del report["files"][kind]
                try:
                    report["files"][kind] = {"sha256": self._upload(entry, kind, server_files)}
                except Verdict as verdict:
                    blame(report, verdict)
                except WireError as error:
                    too_large = isinstance(error, Refused) and error.status == 413
                    cause = f"The {kind} can't be stored: {error}"
                    blame(report, Verdict("failed" if too_large else "lost", cause))
        if stored := report.pop("stored", None):
            files = [
                (entry.folder.take(spool.DATA.format(number), _DATA_BYTES), item["name"])
                for number, item in enumerate(stored)
            ]
            report["stored"] = stage_out(files, str(entry.folder.path), server_files, self._copier)

    def _upload(self, entry: Entry, kind: FileKind, server_files: ServerFiles) -> str:
        # An archive's headers may add to what the limit counts.
        path = entry.folder.take(
            spool.UPLOAD.format(kind), 2 * output_limit(entry.record.job, entry.record.max_sandbox_bytes) + MB
        )
        with path.open("rb") as file:
            sha256 = digest(file)
            server_files.upload(kind, sha256, file, file.tell())
        return sha256

    def _put_start_files(self, folder: Folder) -> list[str]:
        if not self._agent:
            return []
        try:
            with Connection(self._agent, _CALL_SECONDS) as connection:
                return self._start_files.fill(connection, folder.put)
        except WireError as error:
            # As an OSError it hands the job back at no cost, and pauses the CE.
            raise OSError(errno.EIO, f"no start-up files: {error}") from None

    def _order(self, entry: Entry, manifests: list[str], trial: bool) -> spool.Order:
        settings, job = self._settings, entry.record.job
        config = PilotConfig(
            url="",
            token="",
            site=self._site,
            scratch=os.path.join(settings.scratch, f"dirac-wms-job-{entry.record.name}"),
            cores=job["cores"],
            memory_mb=job.get("memory_mb") or None,
            disk_mb=job.get("disk_mb") or None,
            gpus=job.get("gpus", 0),
            # The amounts of a job on several nodes aren't this node's.
            in_batch=not job.get("node_groups"),
            platform=settings.platform,
            give_up_seconds=settings.give_up_seconds,
            kill_grace_seconds=settings.kill_grace_seconds,
            cache_mb=0,
            attributes=settings.attributes,
            manifests=manifests,
            files_spool=str(entry.folder.path),
            files_cache=settings.files_cache,
            script_timeout_seconds=settings.script_timeout_seconds,
            failure_hold_seconds=0,
            isolation=settings.isolation.for_pilot(*self._private),
            trusted_owners=settings.isolation.trusted_owners,
            file_systems=settings.file_systems_for_pilot(*self._private),
        )
        if trial:
            # It tries confinement by itself, and the doctor judges a worker that lacks it.
            config = config._replace(trial=True, trusted_owners=[EVERYBODY])
        job = {**job, "key": ""}
        if entry.record.account and settings.isolation.method not in SANDBOX_METHODS:
            # Its batch job runs as its owner's own account, which keeps it apart.
            job.pop("isolate", None)
            isolation = {**(config.isolation or {}), "method": "none"}
            config = config._replace(isolation=isolation, trusted_owners=[job.get("owner", "")])
        limit = entry.record.max_sandbox_bytes
        return {"config": config._asdict(), "job": job, "max_sandbox_bytes": limit}


def blame(report: Report, verdict: Verdict) -> None:
    """The first cause stands, so this changes only a success."""
    report.pop("stored", None)
    if report.get("outcome") == "succeeded":
        report["outcome"], report["message"] = verdict.outcome, plain(verdict.message)


class _Pages:
    """Lists what was fetched as the server would, with the spool as each item's only place."""

    def __init__(self, folder: Folder, arrival: str) -> None:
        self._folder = folder
        self._arrival = arrival
        self._items: list[StagedInput] = []
        self._count = 0

    def add(self, item: StagedInput) -> None:
        name = spool.INPUT.format(self._count)
        os.chmod(self._arrival, 0o644)
        os.replace(self._arrival, self._folder.path / name)
        item = {**item, "places": [spool.place(name)]}
        item.pop("data", None)
        item.pop("source", None)
        self._items.append(item)
        self._count += 1
        if len(self._items) == _PAGE_ITEMS:
            self.turn(last=False)

    def turn(self, last: bool) -> None:
        page = {"items": self._items, "next": 0 if last else self._count}
        self._folder.put(spool.PAGE.format(self._count - len(self._items)), json.dumps(page).encode())
        self._items = []


class _Run:
    """A copy command as the agent's own child, which doesn't get the agent's token."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | OSError | None = None

    def start(self, command: Command, folder: str, streams: tuple[int, int, int]) -> None:
        given = command.environment.items()
        try:
            self._process = subprocess.Popen(
                [command.program, *command.arguments[1:]],
                stdin=streams[0],
                stdout=streams[1],
                stderr=streams[2],
                cwd=folder,
                env={name: text for name, text in given if name == MARKER or "DIRAC_WMS_" not in name},
                start_new_session=True,
            )
        except OSError as error:
            self._process = error

    def wait(self, seconds: float) -> int | Exception | None:
        if not isinstance(self._process, subprocess.Popen):
            return self._process
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = self._process.wait(seconds)
            return 128 - code if code < 0 else code
        return None

    def finish(self) -> None:
        if isinstance(self._process, subprocess.Popen) and self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
