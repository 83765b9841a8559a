"""A bounded cache that threads can share."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Cache(Generic[K, V]):
    """Drops the least recently used values when their weights add up to more than `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: K, value: V, weight: int = 1) -> V:
        with self._lock:
            if old := self._entries.pop(key, None):
                self._room += old[1]
            self._entries[key] = (value, weight)
            self._room -= weight
            while self._room < 0 and len(self._entries) > 1:
                self._room += self._entries.popitem(last=False)[1][1]
        return value

    def drop(self, key: K) -> None:
        with self._lock:
            if old := self._entries.pop(key, None):
                self._room += old[1]

    def clear(self) -> None:
        with self._lock:
            self._room += sum(weight for _, weight in self._entries.values())
            self._entries.clear()
