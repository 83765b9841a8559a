"""The sandbox store: files in a folder, named by their SHA-256. The database says who may read one."""

import contextlib
import hashlib
import os
import re
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

from dirac_wms.core.errors import BadInput, NotFound, Unavailable

_STALE_UPLOAD_SECONDS = 24 * 3600


def check_sha256(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", text):
        raise BadInput(f"{text[:100]!r} is not a SHA-256 hash in lower-case hex")
    return text


class Upload:
    """A file on its way in. Nothing of it is visible until the store keeps it."""

    def __init__(self, folder: Path) -> None:
        try:
            descriptor, name = tempfile.mkstemp(dir=folder)
        except OSError as error:
            raise _unwritable(error) from error
        self.path = Path(name)
        self.size = 0
        self._file = os.fdopen(descriptor, "wb")
        self._hash = hashlib.sha256()

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    def write(self, data: bytes) -> None:
        try:
            self._file.write(data)
        except OSError as error:
            raise _unwritable(error) from error
        self._hash.update(data)
        self.size += len(data)

    def require_hash(self, sha256: str) -> None:
        if self.sha256 != check_sha256(sha256):
            raise BadInput(f"the upload's checksum is {self.sha256}, not {sha256}")

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def discard(self) -> None:
        """Always safe, also after the store has kept the file."""
        with contextlib.suppress(OSError):
            self._file.close()
        self.path.unlink(missing_ok=True)


class SandboxStore:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._incoming = root / "incoming"
        self._incoming.mkdir(parents=True, exist_ok=True)
        # Recent ones may belong to another server that shares the folder.
        for path in self._incoming.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _STALE_UPLOAD_SECONDS:
                    path.unlink()

    def begin(self) -> Upload:
        return Upload(self._incoming)

    def keep(self, upload: Upload) -> None:
        """Returns once the file and its name are on disk."""
        path = self._path(upload.sha256)
        try:
            upload.sync()
            path.parent.mkdir(exist_ok=True)
            upload.path.replace(path)
            _sync_folder(path.parent)
            _sync_folder(self._root)
        except OSError as error:
            raise _unwritable(error) from error

    def has(self, sha256: str) -> bool:
        return self._path(sha256).exists()

    def open(self, sha256: str) -> BinaryIO:
        try:
            return self._path(sha256).open("rb")
        except FileNotFoundError:
            raise NotFound(f"the sandbox store no longer has the file {sha256}") from None

    def _path(self, sha256: str) -> Path:
        return self._root / check_sha256(sha256)[:2] / sha256


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _unwritable(error: OSError) -> Unavailable:
    return Unavailable(f"the server can't write to its sandbox store: {error.strerror}")
