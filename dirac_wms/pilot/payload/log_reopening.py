"""Tells whether a payload has opened /dev/stdout or /dev/stderr for writing while that was a plain file.

The payload gets the file under a second name, in a folder that holds nothing else. The kernel reports
that name for an open of the device, and the log's own name for `> std.out`.
"""

from __future__ import annotations

import os

from dirac_wms.pilot.host import inotify


class WatchedStream:
    """`descriptor` appends to the file at `path`. It makes `folder`, which must outlast `close`."""

    def __init__(self, path: str, folder: str) -> None:
        os.mkdir(folder)
        self._watch = inotify.watch(folder, inotify.CLOSED_AFTER_WRITING | inotify.ONCE)
        os.link(path, alias := f"{folder}/log")
        try:
            self.descriptor = os.open(alias, os.O_WRONLY | os.O_APPEND)
        finally:
            os.unlink(alias)

    def was_reopened(self) -> bool:
        """So far. Its one event has then ended the watch."""
        inotify.dispatch()
        return not inotify.is_watching(self._watch)

    def close(self) -> bool:
        """Whether it was opened again. Ask when the payload has gone."""
        inotify.dispatch()
        # Its one event has then removed the watch.
        was_reopened = not inotify.unwatch(self._watch)
        os.close(self.descriptor)
        return was_reopened
