"""Measures a running payload, and says when it has passed one of its limits."""

from __future__ import annotations

import contextlib
import os
import resource
import time
from collections.abc import Callable

from dirac_wms.pilot import procfs
from dirac_wms.pilot.loop import Loop, Timer
from dirac_wms.pilot.node import MB
from dirac_wms.pilot.processes import Supervisor, Tree
from dirac_wms.pilot.verdict import Verdict
from dirac_wms.pilot.workspace import Workspace
from dirac_wms.wire.messages import Assignment

_FIRST_SECONDS = 0.2
_LIMITED_SECONDS = 2.0
_UNLIMITED_SECONDS = 20.0
# A payload that is costly to measure is measured less often.
_REST_PER_WORK = 20


class Watchdog:
    """Looks often at first and then less, so a short job costs nothing and a long one next to nothing."""

    def __init__(
        self,
        loop: Loop,
        supervisor: Supervisor,
        job: Assignment,
        tree: Tree,
        workspace: Workspace,
        on_excess: Callable[[Verdict], object],
    ) -> None:
        self._loop = loop
        self._supervisor = supervisor
        self._job = job
        self._tree = tree
        self._workspace = workspace
        self._on_excess = on_excess
        self._cpu_seconds = 0.0
        self._peak_bytes = 0
        self._disk_bytes = 0
        self._pause_seconds = _FIRST_SECONDS
        self._next: Timer | None = loop.after(_FIRST_SECONDS, self._look)
        self._deadline: Timer | None = None
        if seconds := job.get("wall_seconds"):
            message = f"Exceeded the wall time limit of {seconds} s"
            self._deadline = loop.after(seconds, lambda: on_excess(Verdict("failed", message)))

    @property
    def cpu_seconds(self) -> float:
        return max(self._cpu_seconds, self._tree.reaped_cpu_seconds)

    @property
    def peak_mb(self) -> float:
        return max(self._peak_bytes, self._kernel_peak_bytes()) / MB or self._tree.largest_process_kb / 1024

    def cancel(self) -> None:
        for timer in (self._next, self._deadline):
            if timer:
                timer.cancel()
        self._next = None

    def excess(self) -> Verdict | None:
        """The limit that the payload has passed, by all that is known of it so far."""
        memory_bytes = max(self._peak_bytes, self._kernel_peak_bytes())
        for what, used, limit, unit in (
            ("memory", memory_bytes / MB, self._job.get("memory_mb"), "MB"),
            ("disk", self._disk_bytes / MB, self._job.get("disk_mb"), "MB"),
            ("CPU time", self.cpu_seconds, self._job.get("cpu_limit_seconds"), "s"),
        ):
            if limit and used > limit:
                return Verdict("failed", f"Exceeded the {what} limit of {limit} {unit}")
        return None

    def _kernel_peak_bytes(self) -> int:
        """The kernel's figure for a child starts at the pilot's own, so up to there it is only a bound."""
        largest = self._tree.largest_process_kb
        return 1024 * largest if largest > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + 1024 else 0

    def _look(self) -> None:
        members = self._supervisor.members(self._tree)
        reaped = self._tree.reaped_cpu_seconds
        self._loop.in_background(
            lambda: self._measure(members, reaped), self._judge, lambda _: self._judge(0)
        )

    def _measure(self, members: list[int], reaped_cpu_seconds: float) -> float:
        """In a thread, since a large folder or memory map takes long to read. Returns what it cost."""
        began = time.thread_time()
        processes = list(filter(None, map(procfs.status, members)))
        self._cpu_seconds = max(self._cpu_seconds, reaped_cpu_seconds + sum(p.cpu_seconds for p in processes))
        used = sum(process.resident_bytes for process in processes)
        if used > self._peak_bytes and len(processes) > 1:
            used = sum(map(procfs.proportional_bytes, processes))
        self._peak_bytes = max(self._peak_bytes, used)
        if self._job.get("disk_mb"):
            self._disk_bytes = _disk_bytes([self._workspace.folder, self._workspace.temporary])
        return time.thread_time() - began

    def _judge(self, cost_seconds: float) -> None:
        if self._next is None:
            return
        if verdict := self.excess():
            self._on_excess(verdict)
            return
        limited = any(map(self._job.get, ("memory_mb", "disk_mb", "cpu_limit_seconds")))
        self._pause_seconds = min(
            1.5 * self._pause_seconds, _LIMITED_SECONDS if limited else _UNLIMITED_SECONDS
        )
        self._next = self._loop.after(max(self._pause_seconds, _REST_PER_WORK * cost_seconds), self._look)


def _disk_bytes(folders: list[str]) -> int:
    """The blocks in use, so holes and a file's further names count for nothing."""
    total = 0
    linked: set[int] = set()
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    if status.st_ino not in linked:
                        total += 512 * status.st_blocks
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                    elif status.st_nlink > 1:
                        linked.add(status.st_ino)
    return total
