"""Gathers what an attempt leaves, its logs and its output sandbox, for its last report."""

from __future__ import annotations

import base64
import glob
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from dirac_wms.pilot.courier import Courier
from dirac_wms.pilot.inputs import digest
from dirac_wms.pilot.verdict import Verdict
from dirac_wms.pilot.workspace import Workspace
from dirac_wms.wire.errors import ArchiveError, ArchiveTooLarge, Refused, WireError
from dirac_wms.wire.messages import INLINE_BYTES, File, FileKind
from dirac_wms.wire.sandbox import measure, pack, size_in_words

Entry = tuple[Path, str]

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

    def __init__(self, workspace: Workspace, courier: Courier, limit_bytes: int) -> None:
        self.files: dict[FileKind, File] = {}
        self.verdict: Verdict | None = None
        self._workspace = workspace
        self._courier = courier
        self._limit_bytes = limit_bytes
        self._logs = set(workspace.log_names.values())

    def gather(self, outputs: list[str]) -> Harvest:
        try:
            for kind, descriptor in self._workspace.logs.items():
                self._send_log(kind, descriptor)
            self._send_outputs(outputs)
        except OSError as error:
            self._blame(Verdict.of_error(error, "pack the output"))
        return self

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

    def _send_outputs(self, outputs: list[str]) -> None:
        entries = self._find(outputs)
        if entries:
            with self._spool() as file:
                try:
                    sha256, size = pack(entries, file, self._limit_bytes, self._logs)
                except ArchiveError:
                    sha256, size = self._pack_what_fits(entries, file)
                if size:
                    self._send("output", file, size, sha256)

    def _find(self, outputs: list[str]) -> list[Entry]:
        folder = self._workspace.folder
        entries: list[Entry] = []
        missing = []
        for output in outputs:
            paths = [self._workspace.path(output)]
            if not os.path.exists(paths[0]):
                if glob.escape(output) == output:
                    missing.append(output)
                matches = glob.glob(os.path.join(glob.escape(folder), output), recursive=True)
                paths = [path for path in sorted(matches) if os.path.isfile(path) or os.path.isdir(path)]
            for path in paths:
                name = os.path.relpath(path, folder)
                if name not in self._logs:
                    # A file from elsewhere comes back under its base name.
                    outside = not self._workspace.holds(name)
                    entries.append(
                        (Path(path), os.path.basename(os.path.normpath(path)) if outside else name)
                    )
        if missing:
            self._blame(Verdict("failed", f"Missing output: {_listed(missing)}"))
        return entries

    def _pack_what_fits(self, entries: list[Entry], file: IO[bytes]) -> tuple[str, int]:
        """The smallest entries first, so that one huge or faulty file doesn't cost all the others."""
        sized, left_out = [], []
        for entry in dict.fromkeys(entries):
            try:
                sized.append((measure([entry], self._limit_bytes, self._logs), entry))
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
                result = pack(kept, file, self._limit_bytes, self._logs)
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
            self._courier.upload(kind, sha256, file, size)
            self.files[kind] = {"sha256": sha256}
        except WireError as error:
            status = error.status if isinstance(error, Refused) else 0
            self._blame(
                Verdict("failed" if status == 413 else "lost", f"The {kind} can't be stored: {error}")
            )

    def _spool(self) -> IO[bytes]:
        return tempfile.SpooledTemporaryFile(INLINE_BYTES, dir=os.path.dirname(self._workspace.folder))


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
