"""Tells whether a payload has opened its log's file while lines were still on their way through the pipe.

Nothing can make such a reader wait. A lease on the file would, but it fails `tar` and `grep -r`, which open
files without blocking.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from dirac_wms.pilot.host import inotify

_FILE_EVENTS = inotify.MODIFIED | inotify.OPENED | inotify.CLOSED_AFTER_READING | inotify.CLOSED_AFTER_WRITING
# The late lines wait so long for such a reader to finish, since `tar` fails if a file grows under it.
_HOLD_SECONDS = 5.0


class WatchedFolder:
    """Until it has been listed, a program can only have come to a log in it by asking for that name."""

    was_listed = False

    def __init__(self, path: str) -> None:
        self._watch: int | None = inotify.watch(path, inotify.OPENED, self._hear)

    def close(self) -> None:
        with inotify.LOCK:
            if self._watch is not None:
                inotify.unwatch(self._watch)
                self._watch = None

    def _hear(self, events: int) -> None:
        if events & (inotify.IS_FOLDER | inotify.OVERFLOW):
            self.was_listed = True
            self.close()


class WatchedReads:
    """With no `folder`, every reader is taken to have asked for the log by name."""

    missed = False  # a reader has found lines missing
    missed_by_name = False
    # Where lines may be: not yet taken from the pipe, or taken and not yet in the file.
    _in_pipe = _in_hand = False
    _is_early = _is_by_name = False  # of the file's last opening
    _opened_at = 0.0

    def __init__(self, path: str, pipe: str, folder: WatchedFolder | None) -> None:
        self._folder = folder
        self._is_on = True
        # They end with their files, which spares a short job two calls.
        inotify.watch(pipe, inotify.MODIFIED, self._hear_pipe)
        inotify.watch(path, _FILE_EVENTS, self._hear_file)

    def take(self, read: Callable[[], bytes], most_bytes: int) -> bytes:
        """What `read` gets from the pipe, which is all that was written up to now unless it is the most."""
        if not self._is_on:
            return read()
        with inotify.LOCK:
            inotify.dispatch()
            self._in_hand, self._in_pipe = self._in_hand or self._in_pipe, False
            data = read()
            self._in_hand, self._in_pipe = self._in_hand and bool(data), len(data) >= most_bytes
        return data

    def must_hold(self) -> bool:
        """Whether the file must not grow just now."""
        inotify.dispatch()
        return self._is_on and self._is_early and time.monotonic() < self._opened_at + _HOLD_SECONDS

    def stop(self) -> None:
        with inotify.LOCK:
            inotify.dispatch()
            self._is_on = False

    def _hear_pipe(self, events: int) -> None:
        self._in_pipe = not events & inotify.OVERFLOW

    def _hear_file(self, events: int) -> None:
        if events & (inotify.MODIFIED | inotify.OVERFLOW):
            self._in_hand = False
        elif events & inotify.OPENED:
            if self._is_on and (self._in_pipe or self._in_hand):
                self._is_early, self._is_by_name = True, not (self._folder and self._folder.was_listed)
                self._opened_at = time.monotonic()
        else:
            # Only its closing shows what it was opened for.
            if self._is_early and events & inotify.CLOSED_AFTER_READING:
                self.missed, self.missed_by_name = True, self.missed_by_name or self._is_by_name
            self._is_early = False
