"""Cleans up after a pilot, however it ends."""

from __future__ import annotations

import contextlib
import os
import signal
import stat
import time

from dirac_wms.pilot import procfs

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
                for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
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
    remove_tree(scratch)


def traces_to(pid: int, folder: str) -> bool:
    """Whether a process was started by a payload that ran in or under `folder`."""
    paths = (procfs.marked_folder(pid), procfs.open_path(pid, "fd/1"), procfs.open_path(pid, "fd/2"))
    return any(f"{path}/".startswith(f"{folder}/") for path in paths)


def send_signal(pids: list[int], number: int) -> bool:
    """Whether any of them could be sent it."""
    sent = False
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
            sent = True
    return sent


def remove_tree(path: str) -> None:
    """Removes all that it can, read-only and very deep folders too, and follows no link."""
    top = path
    folders = [path]
    lifted = 0
    for folder in folders:
        with contextlib.suppress(OSError):
            if not stat.S_ISDIR(os.lstat(folder).st_mode):
                os.unlink(folder)
                continue
            os.chmod(folder, 0o700)
            for entry in list(os.scandir(folder)):
                with contextlib.suppress(OSError):
                    if not entry.is_dir(follow_symlinks=False):
                        os.unlink(entry.path)
                    elif len(entry.path) < len(top) + 512:
                        folders.append(entry.path)
                    else:
                        # Moving it up keeps every path within the system's limit on length.
                        lifted += 1
                        os.chmod(entry.path, 0o700)
                        os.rename(entry.path, f"{top}/.deep.{lifted}")
                        folders.append(f"{top}/.deep.{lifted}")
    for folder in reversed(folders):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
