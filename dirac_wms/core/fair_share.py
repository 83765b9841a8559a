"""Core-seconds that fade with time, and how long jobs take."""

import math
from collections.abc import Iterable
from typing import NamedTuple

_JOBS_REMEMBERED = 64
_UNKNOWN_SECONDS = 3600.0
_BRIEF_SECONDS = 1.0
# Reports and work taken ahead blur anything shorter.
_LEAST_SECONDS = 2.0


class Use(NamedTuple):
    """So many core-seconds had been used at a time, and so many cores have been running since."""

    cores: int = 0
    core_seconds: float = 0.0
    at: float = 0.0

    def by(self, now: float, half_life_seconds: float) -> float:
        """The core-seconds at `now`. Each counts half after one half-life."""
        if now <= self.at:
            return self.core_seconds
        life = half_life_seconds / math.log(2)
        faded = -math.expm1((self.at - now) / life)
        return self.core_seconds + (self.cores * life - self.core_seconds) * faded

    def plus(self, cores: int, core_seconds: float, now: float, half_life_seconds: float) -> "Use":
        total = self.by(now, half_life_seconds) + core_seconds
        return Use(max(self.cores + cores, 0), max(total, 0.0), max(now, self.at))


class Lengths(NamedTuple):
    """Sums over a queue's jobs that have succeeded, in which the latest count most."""

    jobs: float = 0.0
    seconds: float = 0.0
    squares: float = 0.0

    def plus(self, lengths: Iterable[float]) -> "Lengths":
        (jobs, seconds, squares), kept = self, 1 - 1 / _JOBS_REMEMBERED
        for length in lengths:
            jobs, seconds, squares = jobs * kept + 1, seconds * kept + length, squares * kept + length**2
        return Lengths(jobs, seconds, squares)

    @property
    def mean_seconds(self) -> float:
        return self.seconds / self.jobs if self.jobs else _UNKNOWN_SECONDS

    @property
    def are_brief(self) -> bool:
        return self.mean_seconds < _BRIEF_SECONDS

    @property
    def slot_seconds(self) -> float:
        """The length of the job that one finds in a slot, where long jobs are met more often than short."""
        if not self.jobs:
            return _UNKNOWN_SECONDS
        return max(self.squares / self.seconds if self.seconds else 0.0, _LEAST_SECONDS)
