"""The server's state folder."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from dirac_wms.core.errors import BadInput, Conflict


@contextlib.contextmanager
def claim_folder(state: Path) -> Iterator[None]:
    """Makes the folder, keeps other servers out of it, and sees that `url` exists only while one listens."""
    try:
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (state / "server.lock").open("w")
    except OSError as error:
        raise BadInput(f"{state} can't be the state folder: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(f"another server is using {state}") from None
        except OSError:
            pass  # Lustre has no locks unless it is mounted with them.
        (state / "url").unlink(missing_ok=True)
        try:
            yield
        finally:
            (state / "url").unlink(missing_ok=True)


def write_private(path: Path, content: bytes) -> None:
    """Readers see the whole file or none, and nobody else can ever read it."""
    partial = path.with_name(f"{path.name}.partial")
    partial.unlink(missing_ok=True)
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
