"""Marks the threads that work for pilots, whose writes go ahead of others'."""

import threading

_THREAD = threading.local()


def mark_urgent() -> None:
    _THREAD.urgent = True


def is_urgent() -> bool:
    return hasattr(_THREAD, "urgent")
