"""The requests that a batch system has refused. The server passes over their jobs, and offers others."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from dirac_wms.agents.backoff import Backoff
from dirac_wms.wire.messages import Assignment

# With this many at once, the fault is the CE's and not the jobs'.
_MOST_AT_ONCE = 32
_REMEMBERED = 100
_REASON_CHARACTERS = 200


class Request(NamedTuple):
    owner: str
    cores: int
    memory_mb: int
    disk_mb: int
    gpus: int
    wall_seconds: int

    @classmethod
    def of(cls, job: Assignment) -> "Request":
        sizes = job.get("memory_mb", 0), job.get("disk_mb", 0), job.get("gpus", 0), job.get("wall_seconds", 0)
        return cls(job.get("owner", ""), job["cores"], *sizes)


class Refusals:
    """Each request has a pause of its own, which doubles until a job with it is accepted. Thread-safe."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._known: dict[Request, tuple[Backoff, str]] = {}  # the latest last

    @property
    def are_many(self) -> bool:
        return len(self.advertised()) >= _MOST_AT_ONCE

    def add(self, job: Assignment, words: str) -> float:
        """Returns the request's pause."""
        with self._lock:
            backoff, _ = self._known.pop(Request.of(job), (Backoff(self._clock), ""))
            self._known[Request.of(job)] = backoff, words
            if len(self._known) > _REMEMBERED:
                del self._known[next(iter(self._known))]
            return backoff.fail()

    def forget(self, job: Assignment) -> None:
        with self._lock:
            self._known.pop(Request.of(job), None)

    def words_on(self, job: Assignment) -> str:
        """Empty unless its request is in a pause."""
        with self._lock:
            backoff, words = self._known.get(Request.of(job), (None, ""))
            return words if backoff and backoff.pause_seconds else ""

    def advertised(self) -> list[dict[str, object]]:
        with self._lock:
            return [
                {**request._asdict(), "reason": words[-_REASON_CHARACTERS:]}
                for request, (backoff, words) in self._known.items()
                if backoff.pause_seconds
            ]
