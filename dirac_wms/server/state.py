"""The server's state folder."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from dirac_wms.core.errors import BadInput, Conflict
from dirac_wms.wire.privacy import make_private_folder


@contextlib.contextmanager
def claim_folder(state: Path) -> Iterator[None]:
    """Makes the folder, keeps other servers out of it, and sees that `url` exists only while one listens."""
    try:
        make_private_folder(state)
        lock = (state / "server.lock").open("w")
    except OSError as error:
        raise BadInput(f"{state} can't be the state folder: {error.strerror}") from None
    with lock:
        if not _lock(lock, fcntl.LOCK_NB):
            raise Conflict(f"another server is using {state}")
        (state / "url").unlink(missing_ok=True)
        try:
            yield
        finally:
            (state / "url").unlink(missing_ok=True)


@contextlib.contextmanager
def claim_sqlite(file: Path) -> Iterator[None]:
    """Servers on SQLite would know nothing of each other, whatever their state folders."""
    with file.with_name(f"{file.name}.lock").open("w") as lock:
        if not _lock(lock, fcntl.LOCK_NB):
            raise Conflict(f"another server is using {file}: several servers need MySQL or MariaDB")
        yield


@contextlib.contextmanager
def turn_at(shared: Path) -> Iterator[None]:
    """Makes the folder. Of servers that start together, one makes the keys in it and the rest find them."""
    try:
        make_private_folder(shared)
        lock = (shared / "keys.lock").open("w")
    except OSError as error:
        raise BadInput(f"{shared} can't be the shared folder: {error.strerror}") from None
    with lock:
        _lock(lock)
        yield


def _lock(file: IO[str], flags: int = 0) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | flags)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Lustre has no locks unless it is mounted with them.
    return True


def write_private(path: Path, content: bytes) -> None:
    """Readers see the whole file or none, and nobody else can ever read it."""
    partial = path.with_name(f"{path.name}.partial")
    partial.unlink(missing_ok=True)
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
