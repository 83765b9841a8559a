"""Brings input sandboxes into attempts' folders, fetching each archive once."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from collections import OrderedDict
from pathlib import Path
from typing import IO
from weakref import WeakValueDictionary

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.staging.server_files import ServerFiles
from dirac_wms.wire.errors import ArchiveError, Refused, StorageDown, Unreachable, WireError
from dirac_wms.wire.messages import Input
from dirac_wms.wire.sandbox import unpack

_MAX_ARCHIVES = 1000


class InputCache:
    """Drops the least recently used archives beyond its limit, but never the last. For many threads."""

    def __init__(self, folder: str, limit_bytes: int) -> None:
        os.mkdir(folder, 0o700)
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._lock = threading.Lock()
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._fetching: WeakValueDictionary[str, threading.Semaphore] = WeakValueDictionary()

    def stage(self, entry: Input, folder: str, server_files: ServerFiles, limit_bytes: int) -> None:
        """Raises a Verdict that names the entry, unless the node's own disk is at fault."""
        name = entry["name"]
        try:
            with self._open(entry["sha256"], server_files) as archive:
                unpack(archive, Path(folder), limit_bytes, check=server_files.check, replace=False)
        except ArchiveError as error:
            raise Verdict("failed", f"The input {name} can't be unpacked: {error}") from None
        except WireError as error:
            raise unfetched(name, error) from None

    def _open(self, sha256: str, server_files: ServerFiles) -> IO[bytes]:
        """An open file stays readable when it is dropped from the cache."""
        path = Path(self._folder, sha256)
        with self._lock:
            turn = self._fetching.setdefault(sha256, threading.Semaphore())
        with server_files.holding(turn):
            with self._lock, contextlib.suppress(KeyError, FileNotFoundError):
                del self._sizes[sha256]
                self._sizes[sha256] = path.stat().st_size
                return path.open("rb")
            fetch_archive(sha256, path, server_files)
            with self._lock:
                self._admit(sha256, path.stat().st_size)
                return path.open("rb")

    def _admit(self, sha256: str, size: int) -> None:
        self._sizes[sha256] = size
        total = sum(self._sizes.values())
        while len(self._sizes) > 1 and (total > self._limit_bytes or len(self._sizes) > _MAX_ARCHIVES):
            oldest, dropped = self._sizes.popitem(last=False)
            total -= dropped
            Path(self._folder, oldest).unlink(missing_ok=True)


def fetch_archive(sha256: str, path: Path, server_files: ServerFiles) -> None:
    try:
        with path.open("w+b") as file:
            server_files.download(sha256, file)
            if digest(file) != sha256:
                raise WireError("its checksum is wrong")
    except Exception:
        path.unlink(missing_ok=True)
        raise


def unfetched(name: str, error: WireError) -> Verdict:
    cause = str(error)
    if isinstance(error, StorageDown):
        return Verdict("unavailable", f"The input {name} can't be fetched: {cause}")
    if isinstance(error, Refused) and error.status == 404:
        cause = "the server no longer has it"
    elif isinstance(error, Unreachable):
        cause = "the server is out of reach"
    return Verdict("lost", f"The input {name} can't be fetched: {cause}")


def digest(file: IO[bytes]) -> str:
    """The SHA-256 of all of a seekable file."""
    file.seek(0)
    sha256 = hashlib.sha256()
    while chunk := file.read(256 * 1024):
        sha256.update(chunk)
    return sha256.hexdigest()
