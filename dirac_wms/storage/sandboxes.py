"""The sandbox store: files named by their SHA-256, in a folder or on a storage element.

The database says who may read one.
"""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

from dirac_wms.core.errors import BadInput, NotFound, Unavailable
from dirac_wms.storage.element import StorageElement
from dirac_wms.wire.privacy import make_private_folder

REMOTE_FOLDER = "sandboxes"  # on an element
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

    def __enter__(self) -> "Upload":
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def flush(self) -> None:
        """Afterwards `path` can be read."""
        try:
            self._file.flush()
        except OSError as error:
            raise _unwritable(error) from error

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def discard(self) -> None:
        """Always safe, also after the store has kept the file."""
        with contextlib.suppress(OSError):
            self._file.close()
        self.path.unlink(missing_ok=True)


class SandboxStore:
    """With an element, new files go there and `root` spools them. Those already in `root` stay in use."""

    def __init__(self, root: Path, element: StorageElement | None = None) -> None:
        self._root = root
        self._element = element
        self._incoming = root / "incoming"
        make_private_folder(root)
        self._incoming.mkdir(0o700, exist_ok=True)
        # Recent ones may belong to another server that shares the folder.
        for path in self._incoming.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _STALE_UPLOAD_SECONDS:
                    path.unlink()

    def begin(self) -> Upload:
        return Upload(self._incoming)

    def keep(self, upload: Upload) -> None:
        """Returns once the file and its name are safely stored."""
        path = self._path(upload.sha256)
        try:
            upload.sync()
            if self._element:
                self._send(self._element, upload)
                return
            path.parent.mkdir(0o700, exist_ok=True)
            upload.path.replace(path)
            _sync_folder(path.parent)
            _sync_folder(self._root)
        except OSError as error:
            raise _unwritable(error) from error

    def delete(self, sha256: str) -> None:
        """A file that isn't there is no error."""
        try:
            self._path(sha256).unlink(missing_ok=True)
        except OSError as error:
            raise _unwritable(error) from error
        if self._element:
            self._element.delete(remote_path(sha256))

    def has(self, sha256: str) -> bool:
        try:
            self.size(sha256)
        except NotFound:
            return False
        return True

    def size(self, sha256: str) -> int:
        with contextlib.suppress(FileNotFoundError):
            return self._path(sha256).stat().st_size
        if self._element:
            with contextlib.suppress(NotFound):
                return self._element.size(remote_path(sha256))
        raise _lost(sha256)

    def open(self, sha256: str) -> BinaryIO:
        """A seekable file, which need not have a descriptor."""
        with contextlib.suppress(FileNotFoundError):
            return self._path(sha256).open("rb")
        if self._element:
            with contextlib.suppress(NotFound):
                file = self._element.open(remote_path(sha256))
                return file if file.seekable() else self._spool(file)
        raise _lost(sha256)

    def _send(self, element: StorageElement, upload: Upload) -> None:
        path = remote_path(upload.sha256)
        # Not every element replaces a file in one step, and a job may be reading this one.
        if not element.holds(path, element.measure(path, upload.path, upload.sha256)):
            element.write(path, upload.path, upload.sha256)
        upload.path.unlink()

    def _spool(self, file: BinaryIO) -> BinaryIO:
        try:
            with file, contextlib.ExitStack() as on_failure:
                copy = on_failure.enter_context(tempfile.TemporaryFile(dir=self._incoming))
                shutil.copyfileobj(file, copy)
                copy.seek(0)
                on_failure.pop_all()
                return copy
        except OSError as error:
            raise _unwritable(error) from error

    def _path(self, sha256: str) -> Path:
        return self._root / check_sha256(sha256)[:2] / sha256


def remote_path(sha256: str) -> str:
    return f"{REMOTE_FOLDER}/{sha256[:2]}/{sha256}"


def _lost(sha256: str) -> NotFound:
    return NotFound(f"the sandbox store no longer has the file {sha256}")


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _unwritable(error: OSError) -> Unavailable:
    return Unavailable(f"the server can't write to its sandbox store: {error.strerror}")
