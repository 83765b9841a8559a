"""Gathers what an attempt leaves, its logs, output sandbox and output data, for its last report."""

from __future__ import annotations

import base64
import contextlib
import fnmatch
import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.pilot.staging.input_sandbox import digest
from dirac_wms.pilot.staging.job_data import JobData
from dirac_wms.pilot.staging.output_globs import Entry, LeaveOut, select
from dirac_wms.pilot.staging.server_files import ServerFiles
from dirac_wms.pilot.staging.stage_out import stage_out
from dirac_wms.wire.errors import ArchiveError, ArchiveTooLarge, Refused, WireError
from dirac_wms.wire.messages import INLINE_BYTES, File, FileKind
from dirac_wms.wire.sandbox import UNLIMITED, measure, pack, size_in_words
from dirac_wms.wire.staging import Stored

_CHUNK_BYTES = 256 * 1024
_NAMES_IN_A_MESSAGE = 5


def log_tails(workspace: Workspace, limit_bytes: int) -> dict[FileKind, File]:
    """The end of each log as it stands."""
    files = {}
    for kind, descriptor in workspace.logs.items():
        if size := os.fstat(descriptor).st_size:
            files[kind] = _inline(os.pread(descriptor, limit_bytes, max(0, size - limit_bytes)))
    return files


def short_logs(workspace: Workspace) -> dict[FileKind, File]:
    """The logs for a report that needs no upload. One that is too long for that is cut, and says so."""
    files = {}
    for kind, descriptor in workspace.logs.items():
        if size := os.fstat(descriptor).st_size:
            files[kind] = _inline(b"".join(_cut(descriptor, size, INLINE_BYTES)))
    return files


def named_outputs(names: list[str], workspace: Workspace) -> list[str]:
    """Without those that name a log, which comes back anyway."""
    return [name for name in names if os.path.normpath(name) not in workspace.log_names.values()]


class Harvest:
    """Sends all that can be sent, and keeps the first reason why something couldn't. It blocks."""

    def __init__(self, workspace: Workspace, server_files: ServerFiles, limit_bytes: int) -> None:
        self.files: dict[FileKind, File] = {}
        self.stored: list[Stored] = []
        self.verdict: Verdict | None = None
        self._workspace = workspace
        self._server_files = server_files
        self._limit_bytes = limit_bytes
        self._logs = set(workspace.log_names.values())
        self._leave_out = LeaveOut(self._logs)

    def gather(self, outputs: list[str], job_data: JobData | None, succeeded: bool) -> Harvest:
        try:
            if self._workspace.own and (outputs or job_data):
                self._seal([*outputs, *(job_data.output_data() if job_data else ())])
            for kind, descriptor in self._workspace.logs.items():
                self._send_log(kind, descriptor)
            if job_data:
                self._unload(outputs, job_data, succeeded)
            else:
                self._send_outputs(self._find(outputs))
        except OSError as error:
            self._blame(Verdict.of_error(error, "pack the output"))
        return self

    def _seal(self, patterns: list[str]) -> None:
        """The pilot can read more than an isolated payload, so it sends only what is in its folders."""
        cut, holds = set(self._workspace.seal(self._server_files.check)), self._workspace.holds
        wanted = list(map(os.path.normpath, patterns))
        if outside := [name for name, plain in zip(patterns, wanted) if plain in cut or not holds(name)]:
            message = f"An isolated job's output must be inside its folder, unlike {_listed(outside)}"
            self._blame(Verdict("failed", message))
        globs = [*wanted, *(f"{pattern}/*" for pattern in wanted)]
        if missed := [name for name in sorted(cut) if any(fnmatch.fnmatchcase(name, each) for each in globs)]:
            note = f"[dirac-wms left out links that lead outside the job's folder: {_listed(missed)}]\n"
            logs = self._workspace.logs
            with contextlib.suppress(OSError):
                os.write(logs.get("stderr", logs["stdout"]), os.fsencode(note))

    def _select(self, patterns: list[str], leave_out: LeaveOut) -> tuple[list[Entry], list[str]]:
        if self._workspace.own:
            patterns = list(filter(self._workspace.holds, patterns))
        return select(patterns, self._workspace, leave_out, self._server_files.check)

    def _blame(self, verdict: Verdict) -> None:
        self.verdict = self.verdict or verdict

    def _too_large(self, what: str, then: str) -> None:
        limit = size_in_words(self._limit_bytes)
        self._blame(Verdict("failed", f"{what} is larger than the limit of {limit}, so {then}"))

    def _send_log(self, kind: FileKind, descriptor: int) -> None:
        size = os.fstat(descriptor).st_size
        if size > self._limit_bytes:
            self._too_large(f"The log {self._workspace.log_names[kind]}", "its middle was cut")
            with self._spool() as file:
                for chunk in _cut(descriptor, size, self._limit_bytes):
                    file.write(chunk)
                self._send(kind, file, file.tell())
        elif size:
            with open(descriptor, "rb", closefd=False) as log:
                self._send(kind, log, size)

    def _unload(self, outputs: list[str], job_data: JobData, succeeded: bool) -> None:
        data = self._find_data(job_data)
        if summary := job_data.merge_summary():
            self._send("summary", io.BytesIO(summary), len(summary))
        self._leave_out.groups.append(job_data.staged)
        if job_data.collects:
            self._leave_out.groups += [job_data.shipped, {name for _, name in data}]
            folder = self._workspace.folder
            made = any(name not in self._leave_out for name in os.listdir(folder))
            entries = [(Path(folder), "")] if made else []
        else:
            entries = self._find(job_data.as_merged(outputs))
        if succeeded:
            entries = job_data.for_next_merge(entries, self._leave_out)
        if not job_data.keeps_output:
            self._send_outputs(entries)
            entries = []
        if succeeded and not self.verdict and (data or entries):
            try:
                self._store(data, entries, job_data)
                return
            except Verdict as verdict:
                self._blame(verdict)
                if verdict.outcome != "failed":
                    return
            except ArchiveError as error:
                self._cannot_pack(error)
        # Only a success stays at the site. What a failed job left comes back as usual.
        self._send_outputs(entries)

    def _find_data(self, job_data: JobData) -> list[Entry]:
        leave_out = LeaveOut(self._logs, job_data.shipped, job_data.staged)
        entries, missing = self._select(job_data.output_data(), leave_out)
        if missing:
            self._blame(Verdict("failed", f"Missing output data: {_listed(missing)}"))
        if others := [name for path, name in entries if name in leave_out.named and not path.is_file()]:
            self._blame(Verdict("failed", f"Output data must be files, unlike {_listed(others)}"))
        return [entry for entry in dict.fromkeys(entries) if entry[0].is_file()]

    def _store(self, data: list[Entry], kept: list[Entry], job_data: JobData) -> None:
        # The payload may have emptied its TMPDIR.
        os.makedirs(self._workspace.temporary, exist_ok=True)
        folder = tempfile.mkdtemp(dir=self._workspace.temporary)
        if kept:
            archive = Path(folder, "output.tar.gz")
            with archive.open("wb") as file:
                self._pack(kept, file, UNLIMITED)
            data = [*data, (archive, "")]
        self.stored = stage_out(data, folder, self._server_files, job_data.copier)

    def _send_outputs(self, entries: list[Entry]) -> None:
        if entries:
            with self._spool() as file:
                try:
                    sha256, size = self._pack(entries, file, self._limit_bytes)
                except ArchiveError:
                    sha256, size = self._pack_what_fits(entries, file)
                if size:
                    self._send("output", file, size, sha256)

    def _find(self, outputs: list[str]) -> list[Entry]:
        entries, missing = self._select(outputs, self._leave_out)
        self._leave_out.named -= self._logs
        entries = [entry for entry in entries if entry[1] not in self._logs]
        if missing:
            self._blame(Verdict("failed", f"Missing output: {_listed(missing)}"))
        return entries

    def _pack(self, entries: list[Entry], file: IO[bytes], limit_bytes: int) -> tuple[str, int]:
        return pack(
            entries,
            file,
            limit_bytes,
            self._leave_out,
            self._server_files.check,
            metadata=True,
            skip_loops=True,
        )

    def _pack_what_fits(self, entries: list[Entry], file: IO[bytes]) -> tuple[str, int]:
        """The smallest entries first, so that one huge or faulty file doesn't cost all the others."""
        sized, left_out = [], []
        for entry in dict.fromkeys(entries):
            try:
                sized.append(
                    (
                        measure(
                            [entry],
                            self._limit_bytes,
                            self._leave_out,
                            self._server_files.check,
                            skip_loops=True,
                        ),
                        entry,
                    )
                )
            except ArchiveTooLarge:
                left_out.append(entry[1])
            except ArchiveError as error:
                self._cannot_pack(error)
        kept, room = [], self._limit_bytes
        for size, entry in sorted(sized):
            room -= size
            if room >= 0:
                kept.append(entry)
            else:
                left_out.append(entry[1])
        result = ("", 0)
        while kept and not result[1]:
            file.seek(0)
            file.truncate()
            try:
                result = self._pack(kept, file, self._limit_bytes)
            except ArchiveError as error:
                if not isinstance(error, ArchiveTooLarge):
                    self._cannot_pack(error)
                # Too many members, a clash of names, or headers that took the last of the room.
                left_out += [name for _, name in kept[len(kept) // 2 :]]
                del kept[len(kept) // 2 :]
        if left_out:
            self._too_large("The output sandbox", f"it came back without {_listed(sorted(left_out))}")
        return result

    def _cannot_pack(self, error: ArchiveError) -> None:
        cause = str(error).replace(f"{self._workspace.folder}/", "")
        self._blame(Verdict("failed", f"An output can't be packed: {cause}"))

    def _send(self, kind: FileKind, file: IO[bytes], size: int, sha256: str = "") -> None:
        if size <= INLINE_BYTES:
            file.seek(0)
            self.files[kind] = _inline(file.read(size))
            return
        sha256 = sha256 or digest(file)
        try:
            self._server_files.upload(kind, sha256, file, size)
            self.files[kind] = {"sha256": sha256}
        except Verdict as verdict:
            self._blame(verdict)
        except WireError as error:
            status = error.status if isinstance(error, Refused) else 0
            self._blame(
                Verdict("failed" if status == 413 else "lost", f"The {kind} can't be stored: {error}")
            )

    def _spool(self) -> IO[bytes]:
        return tempfile.SpooledTemporaryFile(INLINE_BYTES, dir=os.path.dirname(self._workspace.root))


def _inline(data: bytes) -> File:
    return {"data": base64.b64encode(data).decode()}


def _cut(descriptor: int, size: int, limit_bytes: int) -> Iterator[bytes]:
    """A log's content, or if that is above the limit, its two ends with a notice between them."""
    if size <= limit_bytes:
        yield from _span(descriptor, 0, size)
        return
    notice = f"\n[dirac-wms cut the middle of this log, which had {size} bytes]\n".encode()[:limit_bytes]
    half = (limit_bytes - len(notice)) // 2
    yield from _span(descriptor, 0, half)
    yield notice
    yield from _span(descriptor, size - half, size)


def _span(descriptor: int, start: int, end: int) -> Iterator[bytes]:
    for offset in range(start, end, _CHUNK_BYTES):
        yield os.pread(descriptor, min(_CHUNK_BYTES, end - offset), offset)


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_IN_A_MESSAGE
    return ", ".join(names[:_NAMES_IN_A_MESSAGE]) + (f" and {more} more" if more > 0 else "")
