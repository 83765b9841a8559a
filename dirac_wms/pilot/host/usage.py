"""Measures a payload's processes through /proc."""

from __future__ import annotations

import time
from typing import NamedTuple

from dirac_wms.pilot.host import procfs
from dirac_wms.pilot.host.safe_fs import disk_bytes

# Memory maps are costly to read, so a peak may be too low by this much.
_SLACK = 1.01
_SLACK_BYTES = 512 * 1024


class Sample(NamedTuple):
    cpu_seconds: float = 0.0  # of the processes that are there, with the children that they waited for
    peak_bytes: int = 0
    disk_bytes: int = 0
    disk_cost_seconds: float = 0.0
    helper_cost_seconds: float = 0.0


class Meter:
    """Counts a shared page once."""

    def __init__(self) -> None:
        self._peak_bytes = 0
        self._mapped_bytes = 0
        self._mapped: dict[int, procfs.Status] = {}  # the processes, as they were when their maps were read

    def sample(self, pids: list[int]) -> Sample:
        processes = list(filter(None, map(procfs.status, pids)))
        used = sum(process.resident_bytes for process in processes)
        if len(processes) <= 1:
            self._peak_bytes = max(self._peak_bytes, used)
        elif used > self._peak_bytes and self._may_have_passed_peak(processes):
            self._mapped = {process.pid: process for process in processes}
            self._mapped_bytes = sum(map(procfs.proportional_bytes, processes))
            self._peak_bytes = max(self._peak_bytes, self._mapped_bytes)
        return Sample(sum(process.cpu_seconds for process in processes), self._peak_bytes)

    def _may_have_passed_peak(self, processes: list[procfs.Status]) -> bool:
        """Memory grows only by new resident pages, or by faults that copy shared ones."""
        most = self._mapped_bytes
        for now in processes:
            if before := self._mapped.get(now.pid):
                copied = (now.faults - before.faults) * procfs.PAGE_BYTES
                most += max(now.resident_bytes - before.resident_bytes, copied)
            else:
                most += now.resident_bytes
        return not self._mapped or most > _SLACK * self._peak_bytes + _SLACK_BYTES


def measure_disk(folders: list[str]) -> tuple[int, float]:
    """The bytes in use, and the seconds that it took to count them."""
    began = time.thread_time()
    return disk_bytes(folders), time.thread_time() - began
