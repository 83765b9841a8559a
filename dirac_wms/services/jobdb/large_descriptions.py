"""Descriptions that take long to parse: each owner has room for some, and a thread that parses them."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from dirac_wms.core.errors import Unavailable
from dirac_wms.core.limits import MB
from dirac_wms.core.pacing import Pacer

T = TypeVar("T")
R = TypeVar("R")
# The id of a submission, and a version of its program.
Key = tuple[int, int]

# An owner's room, by the estimates of `weigh`. It always holds one.
ROOM_BYTES = 512 * MB
_IN_USE_SECONDS, _UNUSED_SECONDS = 5, 1800


@dataclass(slots=True)
class _Entry(Generic[T]):
    owner: str
    result: Future[T] = field(default_factory=Future)
    weight: int = 0
    used_at: float = field(default_factory=time.monotonic)


class LargeDescriptions(Generic[T]):
    """No owner's can displace another's."""

    def __init__(self, pacer: Pacer, parse: Callable[[Key], T], weigh: Callable[[T], int]) -> None:
        self._pacer = pacer
        self._parse = parse
        self._weigh = weigh
        self._lock = threading.Lock()
        self._entries: dict[Key, _Entry[T]] = {}
        self._threads = defaultdict[str, ThreadPoolExecutor](lambda: ThreadPoolExecutor(1, "parser"))

    def find(self, key: Key) -> Future[T] | None:
        if entry := self._entries.get(key):
            entry.used_at = time.monotonic()
        return entry.result if entry else None

    def has_room(self, owner: str) -> bool:
        """False while one more might only displace what is in use, which would then be parsed again."""
        own, since = self._of(owner).values(), time.monotonic() - _IN_USE_SECONDS
        is_busy = any(not entry.result.done() for entry in own)
        return not is_busy and sum(entry.weight for entry in own if entry.used_at > since) <= ROOM_BYTES / 2

    def load(self, key: Key, owner: str) -> Future[T]:
        with self._lock:
            if not (entry := self._entries.get(key)):
                entry = self._entries[key] = _Entry(owner)
                self._threads[owner].submit(self._load, key, entry)
        return entry.result

    def run(self, owner: str, work: Callable[[], R]) -> Future[R]:
        """In the owner's thread and at their pace. `work` must not wait for a description."""

        def paced() -> R:
            with self._pacer.charging(owner, may_wait=True):
                return work()

        with self._lock:
            return self._threads[owner].submit(paced)

    def put(self, key: Key, owner: str, value: T) -> None:
        entry = self._entries[key] = _Entry(owner, weight=self._weigh(value))
        entry.result.set_result(value)
        self._make_room(entry)

    def forget(self, key: Key) -> None:
        self._entries.pop(key, None)

    def drop_unused(self) -> bool:
        """A duty of each server."""
        for key, entry in self._entries.copy().items():
            if entry.result.done() and entry.used_at < time.monotonic() - _UNUSED_SECONDS:
                self.forget(key)
        return False

    def _load(self, key: Key, entry: _Entry[T]) -> None:
        try:
            with self._pacer.charging(entry.owner, may_wait=True):
                value = self._parse(key)
        except Exception as error:
            # Any other error would come again, so it is kept as the result.
            if isinstance(error, Unavailable):
                self.forget(key)
            entry.result.set_exception(error)
        else:
            entry.weight, entry.used_at = self._weigh(value), time.monotonic()
            entry.result.set_result(value)
            self._make_room(entry)

    def _of(self, owner: str) -> dict[Key, _Entry[T]]:
        return {key: entry for key, entry in self._entries.copy().items() if entry.owner == owner}

    def _make_room(self, newest: _Entry[T]) -> None:
        own = self._of(newest.owner)
        excess = sum(entry.weight for entry in own.values()) - ROOM_BYTES
        for key, entry in sorted(own.items(), key=lambda item: item[1].used_at):
            if excess > 0 and entry.weight and entry is not newest:
                excess -= entry.weight
                self.forget(key)
