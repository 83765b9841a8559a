"""Tells whether a payload has opened /dev/stdout or /dev/stderr for writing while that was a plain file.

The payload gets the file under a second name, in a folder that holds nothing else. The kernel reports
that name for an open of the device, and the log's own name for `> std.out`.
"""

from __future__ import annotations

import contextlib
import functools
import os

from dirac_wms.pilot.host import kernel

_CLOSED_AFTER_WRITING, _ONCE = 0x8, 0x80000000


@functools.cache
def _inotify() -> int:
    """One for all logs, since an account may have only 128."""
    return kernel.call("inotify_init1", os.O_CLOEXEC | os.O_NONBLOCK)


class WatchedStream:
    """`descriptor` appends to the file at `path`. It makes `folder`, which must outlast `close`."""

    def __init__(self, path: str, folder: str) -> None:
        os.mkdir(folder)
        self._watch = kernel.call("inotify_add_watch", _inotify(), folder, _CLOSED_AFTER_WRITING | _ONCE)
        os.link(path, alias := f"{folder}/log")
        try:
            self.descriptor = os.open(alias, os.O_WRONLY | os.O_APPEND)
        finally:
            os.unlink(alias)

    def close(self) -> bool:
        """Whether it was opened again. Ask when the payload has gone."""
        with contextlib.suppress(BlockingIOError):
            os.read(_inotify(), 4096)
        try:
            kernel.call("inotify_rm_watch", _inotify(), self._watch)
        except OSError:
            # Its one event has removed it.
            return True
        finally:
            os.close(self.descriptor)
        return False
