"""Core-seconds that fade with time."""

import math
from typing import NamedTuple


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
