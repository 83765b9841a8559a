"""Lets threads that come at the same time share one transaction, and so one wait for the disk."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from dirac_wms.core.errors import Unavailable

T = TypeVar("T")
R = TypeVar("R")


@dataclass(slots=True, eq=False)
class _Entry(Generic[T, R]):
    item: T
    woken: threading.Event = field(default_factory=threading.Event)
    result: tuple[R] | None = None
    outage: Unavailable | None = None
    leads: bool = False


class GroupCommit(Generic[T, R]):
    """`work` gives a result for each item, or raises. It must be safe to repeat with any one of them."""

    def __init__(self, work: Callable[[Sequence[T]], Sequence[R]]) -> None:
        self._work = work
        self._lock = threading.Lock()
        self._waiting: list[_Entry[T, R]] = []
        self._is_busy = False

    def run(self, item: T) -> R:
        """A thread that comes alone doesn't wait. Those that come meanwhile make the next batch."""
        entry = _Entry[T, R](item)
        with self._lock:
            self._waiting.append(entry)
            entry.leads, self._is_busy = not self._is_busy, True
            must_wait = not entry.leads
        if must_wait:
            entry.woken.wait()
        if entry.leads:
            self._lead()
        if entry.outage:
            raise entry.outage
        # With no result, one of the batch has spoilt it. Alone, each gets its own answer.
        return (entry.result or self._work([item]))[0]

    def _lead(self) -> None:
        with self._lock:
            batch, self._waiting = self._waiting, []
        try:
            for entry, result in zip(batch, self._work([entry.item for entry in batch]), strict=True):
                entry.result = (result,)
        except Exception as error:
            if len(batch) == 1:
                raise
            if isinstance(error, Unavailable) and error.__cause__:
                # The database's own fault. The commit may have happened, so only a client can repeat it.
                for entry in batch:
                    entry.outage = Unavailable(error.message)
        finally:
            with self._lock:
                self._is_busy = bool(self._waiting)
                if self._waiting:
                    self._waiting[0].leads = True
                    self._waiting[0].woken.set()
            for entry in batch:
                entry.woken.set()
