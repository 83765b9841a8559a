"""Unpacks the tar files of an input sandbox beside themselves, as DIRAC's jobs expect."""

from __future__ import annotations

import contextlib
import errno
import importlib
import os
import shutil
import tarfile
from collections.abc import Callable, Iterator
from typing import IO, cast

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.payload.input_snapshot import folders_above
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.wire.errors import ArchiveError
from dirac_wms.wire.sandbox import DAMAGE, MAX_MEMBERS, name_parts

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_HEADER_BYTES = 1024 * 1024
_CHUNK_BYTES = 256 * 1024
_CLASHES = (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EMLINK)


class _Stream:
    """A file's content, decompressed. It gives only its allowance, since tarfile keeps a whole header."""

    def __init__(self, source: IO[bytes], check: Callable[[], object]) -> None:
        self._source = source
        self._check = check
        self.allowance = _HEADER_BYTES

    def read(self, size: int) -> bytes:
        self._check()
        try:
            data = self._source.read(size)
        except Exception as error:
            # Each decompressor has its own error, and some use an OSError without a number.
            if getattr(error, "errno", None):
                raise
            raise ArchiveError(f"it is damaged: {error}") from None
        self.allowance -= len(data)
        if self.allowance < 0:
            raise ArchiveError("it has an oversized header")
        return data


class Unpacker:
    """It replaces no file but its own, and makes links last, so that it never writes through one.

    `check` is called often, and may raise to end the work.
    """

    def __init__(self, workspace: Workspace, disk_mb: int, check: Callable[[], object]) -> None:
        self._workspace = workspace
        self._check = check
        self._disk_mb = disk_mb
        # With no limit of its own, a job must leave room for its neighbours.
        self._bytes_left = disk_mb << 20 or shutil.disk_usage(workspace.folder).free // 2
        self._members_left = MAX_MEMBERS
        self._files: set[str] = set()
        self._links: dict[str, str] = {}

    def unpack(self, name: str) -> None:
        """Does nothing unless this input is a tar file, whatever it is called."""
        try:
            if self._is_tar(name):
                with self._opened(name) as stream:
                    self._extract_all(stream)
        except (ArchiveError, *DAMAGE) as error:
            message = (
                f"The input {name} can't be unpacked: {error}. UnpackInputSandbox = false leaves it packed"
            )
            raise Verdict("failed", message) from None

    def finish(self) -> list[str]:
        """Makes the symbolic links. Returns the names of all that was made, but for links that lead out."""
        top, made = os.path.realpath(self._workspace.folder), []
        # The pilot opens the logs by their names, so no link may lie on the way to one.
        logs = self._workspace.log_names.values()
        barred = {*logs, *(folder for log in logs for folder in folders_above(log))}
        for name, target in self._links.items():
            self._check()
            path = f"{top}/{name}"
            if name not in barred and not os.path.lexists(path):
                # `_extract` made its folder, which no link has replaced.
                try:
                    os.symlink(target, path)
                except OSError as error:
                    if error.errno not in (*_CLASHES, errno.ENOENT):
                        raise
                    raise Verdict("failed", f"The link {name} can't be unpacked: {error.strerror}") from None
                made.append(name)
        return [
            *self._files,
            *(name for name in made if os.path.realpath(f"{top}/{name}").startswith(f"{top}/")),
        ]

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[_Stream]:
        with open(self._workspace.path(name), "rb") as file:
            start = os.pread(file.fileno(), 8, 0)
            module = next((module for magic, module in _COMPRESSIONS.items() if start.startswith(magic)), "")
            try:
                source = importlib.import_module(module).open(file) if module else file
            except ImportError:
                raise Verdict("lost", f"This node's Python has no {module}, to unpack {name}") from None
            with source:
                yield _Stream(source, self._check)

    def _is_tar(self, name: str) -> bool:
        try:
            with self._opened(name) as stream:
                tarfile.TarInfo.frombuf(stream.read(tarfile.BLOCKSIZE), "utf-8", "surrogateescape")
        except (ArchiveError, *DAMAGE):
            return False
        return True

    def _extract_all(self, stream: _Stream) -> None:
        with tarfile.open(fileobj=cast("IO[bytes]", stream), mode="r|", encoding="utf-8") as archive:
            for member in iter(archive.next, None):
                self._admit(member)
                stream.allowance = member.size + _HEADER_BYTES
                try:
                    self._extract(archive, member, "/".join(name_parts(member.name)))
                except OSError as error:
                    if error.errno not in _CLASHES:
                        raise
                    raise ArchiveError(f"{member.name[:200]!r}: {error.strerror}") from None
                # tarfile remembers every header, which a stream has no use for.
                vars(archive)["members"].clear()
            # It takes a damaged header for the end, and the checksum comes after the end.
            stream.allowance = _HEADER_BYTES
            while rest := cast("IO[bytes]", archive.fileobj).read(_CHUNK_BYTES):
                if rest.strip(b"\0"):
                    raise ArchiveError("it is damaged, or has data after its end")

    def _admit(self, member: tarfile.TarInfo) -> None:
        self._members_left -= 1
        self._bytes_left -= member.size
        if member.size < 0:
            raise ArchiveError("it is damaged")
        if self._members_left < 0:
            raise ArchiveError(f"the sandbox's tar files hold more than {MAX_MEMBERS:,} files and folders")
        if self._bytes_left < 0 and self._disk_mb:
            raise Verdict(
                "failed", f"Exceeded the disk limit of {self._disk_mb} MB in unpacking inputs", "disk"
            )
        if self._bytes_left < 0:
            raise ArchiveError("it would take over half of the free scratch space, and the job has no Disk")

    def _extract(self, archive: tarfile.TarFile, member: tarfile.TarInfo, name: str) -> None:
        path = self._workspace.path(name)
        os.makedirs(path if member.isdir() else os.path.dirname(path), exist_ok=True)
        if not (member.isreg() or member.islnk() or member.issym()):
            return
        original = "/".join(name_parts(member.linkname)) if member.islnk() else None
        if name == original:
            return
        if name in self._files:
            self._files.remove(name)
            os.unlink(path)
        elif os.path.isfile(path):
            return
        self._links.pop(name, None)
        if member.issym():
            self._links[name] = member.linkname
        elif original in self._links:
            self._links[name] = self._links[original]
        elif original is None:
            self._write(cast("IO[bytes]", archive.extractfile(member)), member, path)
            self._files.add(name)
        elif os.path.isfile(self._workspace.path(original)):
            os.link(self._workspace.path(original), path)
            self._files.add(name)
        else:
            raise ArchiveError(f"{name[:200]!r} is a hard link to a file that it doesn't hold")

    def _write(self, content: IO[bytes], member: tarfile.TarInfo, path: str) -> None:
        with open(
            os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, member.mode & 0o777 | 0o600), "wb"
        ) as file:
            while chunk := content.read(_CHUNK_BYTES):
                # The holes of a sparse file read nothing from the stream.
                self._check()
                file.write(chunk)
        os.utime(path, (member.mtime, member.mtime))
