"""A short second name for a pilot's scratch folder, since a Unix socket's path may have only 107 bytes."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os

from dirac_wms.pilot.host import procfs

# In scratch. It holds the link's path.
_RECORD = "short-path"
_PLACES = ("/tmp", "/var/tmp", "/dev/shm")
_LINK = "s"
_SHORT_ENOUGH_BYTES = 26


def make(scratch: str) -> None:
    """Unless it is short already, or the node has no place for the link."""
    for place in _PLACES if len(os.fsencode(scratch)) > _SHORT_ENOUGH_BYTES else ():
        _sweep_dead(place)
        # The link has a folder of its own, since in /tmp itself other accounts may not follow it.
        folder = f"{os.path.realpath(place)}/dw-{os.urandom(4).hex()}"
        try:
            os.mkdir(folder, 0o700)
        except OSError:
            continue
        try:
            os.chmod(folder, 0o711)
            os.symlink(scratch, f"{folder}/{_LINK}")
            # systemd-tmpfiles leaves a locked folder alone, however old it is.
            with contextlib.suppress(OSError):
                fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
            with open(f"{scratch}/{_RECORD}", "xb") as file:
                file.write(os.fsencode(f"{folder}/{_LINK}"))
        except OSError:
            _remove(folder)
        else:
            return


def of(scratch: str) -> str:
    """Empty if it has none."""
    return os.fsdecode(procfs.read(f"{scratch}/{_RECORD}"))


def sweep(scratch: str) -> None:
    with contextlib.suppress(OSError):
        if os.readlink(link := of(scratch)) == scratch:
            _remove(os.path.dirname(link))


def _sweep_dead(place: str) -> None:
    """A batch system that kills a pilot and its guardian may remove their scratch folder, with its record."""
    for link in glob.glob(f"{place}/dw-{'[0-9a-f]' * 8}/{_LINK}"):
        with contextlib.suppress(OSError):
            folder = os.open(os.path.dirname(link), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(folder).st_uid == os.geteuid() and not os.path.exists(link):
                    _remove(os.path.dirname(link))
            finally:
                os.close(folder)


def _remove(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(f"{folder}/{_LINK}")
    with contextlib.suppress(OSError):
        os.rmdir(folder)
