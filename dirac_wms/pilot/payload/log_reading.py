"""Tells whether a payload has opened its log's file while lines were still on their way through the pipe.

Nothing can make such a reader wait. A lease on the file would, but it fails `tar` and `grep -r`, which open
files without blocking. So the attempt is void, and the server has the job run again.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from dirac_wms.pilot.host import inotify, safe_fs

_CLOSED = inotify.CLOSED_AFTER_READING | inotify.CLOSED_AFTER_WRITING
_FILE_EVENTS = inotify.READ | inotify.MODIFIED | inotify.OPENED | _CLOSED
# The late lines wait so long for such a reader to finish, since `tar` fails if a file grows under it.
_HOLD_SECONDS = 5.0
_LATE_BYTES = 256 * 1024


class WatchedReads:
    missed = False  # a reader has found lines missing
    # Where lines may be: not yet taken from the pipe, or taken and not yet in the file.
    _in_pipe = _in_hand = False
    _taken = b""
    _is_early = False  # the file's last opening was, and hasn't been closed
    _opened_at = 0.0
    _was_opened = False
    _is_unread = False  # it has been opened, and nothing has been read yet
    # Of a reader that came early: the lines that it lacked, and whether any was printed while it read.
    _late: bytes | None = None
    _has_printed = False

    def __init__(self, path: str, pipe: str) -> None:
        self._path = path
        self._is_on = True
        # They end with their files, which spares a short job two calls.
        inotify.watch(pipe, inotify.MODIFIED, self._hear_pipe)
        inotify.watch(path, _FILE_EVENTS, self._hear_file)

    def take(self, read: Callable[[], bytes], most_bytes: int) -> bytes:
        """What `read` gets from the pipe, which is all that was written up to now unless it is the most."""
        if not self._is_on and self._late is None:
            return read()
        with inotify.LOCK:
            inotify.dispatch()
            self._in_hand, self._in_pipe = self._in_hand or self._in_pipe, False
            data = self._taken = read()
            self._in_hand, self._in_pipe = self._in_hand and bool(data), len(data) >= most_bytes
            if self._late is not None:
                self._late = (self._late + data)[:_LATE_BYTES]
                if not self._is_early and not (self._in_pipe and len(self._late) < _LATE_BYTES):
                    self.missed = self.missed or bool(self._late and not self._is_own_listing(self._late))
                    self._late = None
        return data

    def must_hold(self) -> bool:
        """Whether the file must not grow just now."""
        inotify.dispatch()
        return self._is_on and self._is_early and time.monotonic() < self._opened_at + _HOLD_SECONDS

    def stop(self) -> None:
        with inotify.LOCK:
            inotify.dispatch()
            self._is_on = False

    def _is_own_listing(self, late: bytes) -> bool:
        """`tar -v` names each file as it reads it, so it always lacks its own last lines. That is no loss."""
        folder, name = os.path.split(os.fsencode(self._path))
        paths = {os.path.normpath(line) for line in late.splitlines()}
        if not (self._has_printed and name in paths and len(late) < _LATE_BYTES):
            return False
        try:
            with safe_fs.pinned(os.fsdecode(folder)) as here:
                tops = {os.fsdecode(path.partition(b"/")[0]) for path in paths}
                return all(os.path.lexists(f"{here}/{top}") for top in tops)
        except OSError:
            return False

    def _note_early(self) -> None:
        # Only a single reader can be taken for `tar -v`.
        self.missed = self.missed or self._late is not None
        self._is_early, self._opened_at = True, time.monotonic()
        if self._late is None:
            self._late, self._has_printed = self._taken, False

    def _hear_pipe(self, events: int) -> None:
        self._in_pipe = not events & inotify.OVERFLOW
        if self._is_on and self._is_unread and not self._is_early:
            self._note_early()
        self._has_printed = self._has_printed or self._is_early

    def _hear_file(self, events: int) -> None:
        if events & inotify.OVERFLOW:
            # A program that reads its log so often has most likely done so unheard.
            self.missed = self.missed or (self._is_on and self._was_opened)
        if events & (inotify.MODIFIED | inotify.OVERFLOW):
            self._in_hand, self._taken = False, b""
        elif events & inotify.OPENED:
            self._was_opened = self._is_unread = True
            if self._is_on and (self._in_pipe or self._in_hand):
                self._note_early()
        elif events & inotify.READ:
            self._is_unread = False
        else:
            # Only its closing shows what it was opened for.
            if self._is_early and events & inotify.CLOSED_AFTER_WRITING:
                self._late = None
            self._is_early = self._is_unread = False
