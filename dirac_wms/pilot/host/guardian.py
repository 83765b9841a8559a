"""The guardian is a process that cleans up after a pilot, however the pilot ends."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from dirac_wms.pilot.common.config import LEAVING_SIGNALS
from dirac_wms.pilot.host import cgroups, procfs, short_path
from dirac_wms.pilot.host.process_access import traces_to
from dirac_wms.pilot.host.safe_fs import remove_tree
from dirac_wms.pilot.host.signals import send_signal

__all__ = ["Guardian", "clear", "remove_tree", "send_signal", "sweep"]

_SWEEP_SECONDS = 5.0


class Guardian:
    """A small process that waits for this one to go, and then sweeps. Make it before any thread."""

    def __init__(self, scratch: str) -> None:
        pilot = os.getpid()
        session = pilot if os.getsid(0) == pilot else 0
        waiting_end, self._lifeline = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self._lifeline)
                for number in LEAVING_SIGNALS:
                    signal.signal(number, signal.SIG_IGN)
                os.read(waiting_end, 1)
                sweep(scratch, session, spare=pilot)
            finally:
                os._exit(0)
        os.close(waiting_end)
        # In a group of its own it outlives a SIGKILL of the pilot's group.
        os.setpgid(self.pid, self.pid)

    def dismiss(self) -> None:
        """Returns once it has swept."""
        os.close(self._lifeline)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, 0)


def sweep(scratch: str, session: int = 0, spare: int = 0) -> None:
    """Kills every process of the payloads that ran under `scratch`, then removes that folder.

    With the pilot gone, they are known by the marker in their environment, by writing to a log there,
    by being in the pilot's own `session`, or by descending from such a process. Standing in the folder
    isn't enough, since an operator's shell may do that.
    """
    spared = (os.getpid(), spare)
    deadline = time.monotonic() + _SWEEP_SECONDS
    while time.monotonic() < deadline:
        found = [
            process.pid
            for process in procfs.all_processes()
            if process.alive
            and process.pid not in spared
            and ((session and process.session == session) or traces_to(process.pid, scratch))
        ]
        if not send_signal(
            [pid for pid in procfs.with_descendants(found) if pid not in spared], signal.SIGKILL
        ):
            break
        time.sleep(0.01)
    cgroups.sweep(scratch)
    short_path.sweep(scratch)
    with contextlib.suppress(OSError):
        for name in os.listdir(scratch):
            _wipe(f"{scratch}/{name}")
    remove_tree(scratch)


def clear(folder: str) -> None:
    """Removes one of an attempt's folders, with the help of its mapped account if need be. It blocks."""
    remove_tree(folder)
    if _wipe(folder):
        remove_tree(folder)


def _wipe(folder: str) -> bool:
    if not os.path.isdir(f"{folder}/own") and not os.path.isdir(f"{folder}/left"):
        return False
    # Few pilots need it, and their guardians stay small.
    from dirac_wms.pilot.host.sudo import wipe

    wipe(folder)
    return True
