"""Decides how many more jobs a batch CE should be sent."""

import math
from collections.abc import Callable
from typing import NamedTuple

from dirac_wms.agents.batch.base import Load
from dirac_wms.agents.settings import CeSettings

_BURST_SECONDS = 10


class QueueRoom(NamedTuple):
    jobs: int
    reason: str  # why no more


def queue_room(load: Load, max_queued_ratio: float) -> QueueRoom:
    """A job may be added while none is queued, or while queued jobs / total CPUs is below the ratio."""
    most = max(1, math.ceil(round(min(max_queued_ratio * load.total_cpus, 1e9), 6)))
    cpus = f"{load.total_cpus} CPUs" if load.total_cpus else "an unknown number of CPUs (set total_cpus)"
    return QueueRoom(max(0, most - load.queued), f"Its queue has {load.queued} waiting for {cpus}")


class Rate:
    """Allows `submissions_per_minute`, and a burst of ten seconds' worth."""

    def __init__(self, settings: CeSettings, clock: Callable[[], float]) -> None:
        self._per_second = settings.submissions_per_minute / 60
        self._burst = max(1.0, self._per_second * _BURST_SECONDS)
        self._clock = clock
        self._saved = self._burst
        self._saved_at = clock()

    def room(self) -> QueueRoom:
        return QueueRoom(int(self._allowance()), "It is at its limit of submissions_per_minute")

    def wait_seconds(self) -> float:
        return max(0.0, 1 - self._allowance()) / self._per_second

    def spend(self) -> None:
        self._saved, self._saved_at = self._allowance() - 1, self._clock()

    def _allowance(self) -> float:
        return min(self._burst, self._saved + (self._clock() - self._saved_at) * self._per_second)
