"""The kernel's reports of what is done to files. They come in one queue, in the order of the deeds."""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import threading
from collections.abc import Callable

from dirac_wms.pilot.host import kernel

READ, MODIFIED, CLOSED_AFTER_WRITING, CLOSED_AFTER_READING, OPENED = 0x1, 0x2, 0x8, 0x10, 0x20
OVERFLOW, _REMOVED, ONCE = 0x4000, 0x8000, 0x80000000

_HEAD = struct.Struct("iIII")
_READ_BYTES, _LONGEST_EVENT_BYTES = 64 * 1024, 512

# Handlers run under it.
LOCK = threading.RLock()
_handlers: dict[int, Callable[[int], object]] = {}


@functools.cache
def _queue() -> int:
    """One for the whole pilot, since an account may have only 128."""
    return kernel.call("inotify_init1", os.O_CLOEXEC | os.O_NONBLOCK)


def watch(path: str, events: int, handler: Callable[[int], object] = lambda _: None) -> int:
    """A file can have one watch, which ends with the file. Every handler hears of an OVERFLOW."""
    with LOCK:
        number = kernel.call("inotify_add_watch", _queue(), path, events)
        _handlers[number] = handler
    return number


def unwatch(number: int) -> bool:
    """False if it had ended already."""
    with LOCK:
        _handlers.pop(number, None)
        try:
            kernel.call("inotify_rm_watch", _queue(), number)
        except OSError:
            return False
    return True


def is_watching(number: int) -> bool:
    """As of the last `dispatch`."""
    return number in _handlers


def dispatch() -> None:
    """Gives the handlers all that has happened so far."""
    with LOCK, contextlib.suppress(BlockingIOError):
        while True:
            data, at = os.read(_queue(), _READ_BYTES), 0
            while at < len(data):
                number, events, _, name_bytes = _HEAD.unpack_from(data, at)
                at += _HEAD.size + name_bytes
                if events & OVERFLOW:
                    for each in list(_handlers.values()):
                        each(events)
                elif events & _REMOVED:
                    _handlers.pop(number, None)
                elif handler := _handlers.get(number):
                    handler(events)
            if len(data) < _READ_BYTES - _LONGEST_EVENT_BYTES:
                return
