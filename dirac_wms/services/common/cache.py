"""A bounded cache that threads can share."""

import threading
from operator import itemgetter
from typing import Generic, TypeVar

from cachetools import LRUCache

K = TypeVar("K")
V = TypeVar("V")


class Cache(Generic[K, V]):
    """Drops the least recently used values when their weights add up to more than `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._entries: LRUCache[K, tuple[V, int]] = LRUCache(capacity, itemgetter(1))
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            return self._entries.get(key, (None, 0))[0]

    def put(self, key: K, value: V, weight: int = 1) -> V:
        with self._lock:
            self._entries[key] = value, min(weight, int(self._entries.maxsize))
        return value

    def drop(self, key: K) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
