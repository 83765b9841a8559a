"""Measures a running payload, and says when it has passed one of its limits."""

from __future__ import annotations

import contextlib
import os
import resource
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from dirac_wms.pilot.common.errors import Limit, Verdict
from dirac_wms.pilot.common.loop import Loop, Timer
from dirac_wms.pilot.host import procfs, scratch_faults
from dirac_wms.pilot.host.cgroups import Cgroup, Cgroups
from dirac_wms.pilot.host.node import MB
from dirac_wms.pilot.host.sampler import Sampler
from dirac_wms.pilot.host.supervisor import Tree
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.wire.messages import Assignment
from dirac_wms.wire.sandbox import size_in_words

_FIRST_SECONDS = 0.2
_USUAL_SECONDS = 2.0
_LONGEST_SECONDS = 10.0
_LONGEST_DISK_SECONDS = 300.0
# The share of a core that looking at all payloads should take, and the most that one may.
_BUDGET = 0.002
_MOST = 0.05
_SLOW_SECONDS = 0.05
# A job fails for a log above the sandbox limit. At this many times that, it isn't left to fill the disk.
_FLOOD_FACTOR = 4
_SMALLEST_FLOOD_BYTES = 16 * MB
# For so long a payload waits for room for its log.
_LOG_PATIENCE_SECONDS = 60.0


class Used(NamedTuple):
    """What a job has used before this run of its payload."""

    wall_seconds: float = 0.0
    cpu_seconds: float = 0.0

    def plus(self, more: Used) -> Used:
        return Used(self.wall_seconds + more.wall_seconds, self.cpu_seconds + more.cpu_seconds)


class WatchdogContext(NamedTuple):
    """The parts of the pilot that a watchdog uses."""

    loop: Loop
    sampler: Sampler
    cgroups: Cgroups | None
    log_limit_bytes: int


def make_cgroup(cgroups: Cgroups | None, job: Assignment) -> Cgroup | None:
    """Its cap is a little above the limit, so that a payload which grows slowly gets TERM first."""
    if not (cgroups and job.get("memory_mb")):
        return None
    return cgroups.make(f"{job['job']}.{job['attempt']}", (job["memory_mb"] * 11 // 10 + 64) * MB)


class Watchdog:
    """Samples often at first and then less, so a short job costs nothing and a long one next to nothing."""

    is_slow = False
    _cpu_seconds = _cost_seconds = _disk_due = 0.0
    _peak_bytes = _disk_bytes = _hog_bytes = _log_bytes = _last_bytes = 0
    _pause_seconds = _FIRST_SECONDS
    _deadline: Timer | None = None
    _is_first = True

    def __init__(
        self,
        context: WatchdogContext,
        job: Assignment,
        tree: Tree,
        workspace: Workspace,
        on_excess: Callable[[Verdict], object],
        before: Used,
    ) -> None:
        self._before = before
        self._context = context
        self._job = job
        self._tree = tree
        self._workspace = workspace
        self._on_excess = on_excess
        context.sampler.add(self, _FIRST_SECONDS, may_be_early=False)
        if job.get("wall_seconds"):
            self.set_deadline()

    @property
    def cpu_seconds(self) -> float:
        return max(self._cpu_seconds, self._tree.reaped_cpu_seconds)

    @property
    def peak_mb(self) -> float:
        return max(self._peak_bytes, self._kernel_peak_bytes()) / MB or self._tree.largest_process_kb / 1024

    def set_deadline(self) -> None:
        """Call it when the payload is suspended or resumed."""
        if self._deadline:
            self._deadline.cancel()
        if (seconds := self._job.get("wall_seconds")) and not self._tree.suspended:
            verdict = Verdict("failed", f"Exceeded the wall time limit of {seconds} s", "wall")
            left = seconds - self._before.wall_seconds - self._tree.wall_seconds
            self._deadline = self._context.loop.after(left, partial(self._on_excess, verdict))

    def cancel(self) -> None:
        self._context.sampler.remove(self)
        if self._deadline:
            self._deadline.cancel()

    def burst(self) -> bool:
        """Whether the kernel has killed one of its processes for memory."""
        burst_bytes = self._tree.cgroup.burst_bytes() if self._tree.cgroup else 0
        self._peak_bytes = max(self._peak_bytes, burst_bytes)
        return bool(burst_bytes)

    def excess(self) -> Verdict | None:
        """The limit that the payload has passed, by all that is known of it so far."""
        job = self._job
        limits: tuple[tuple[Limit, str, float, int | None, str], ...] = (
            (
                "memory",
                "memory",
                max(self._peak_bytes, self._kernel_peak_bytes()) / MB,
                job.get("memory_mb"),
                "MB",
            ),
            ("disk", "disk", self._disk_bytes / MB, job.get("disk_mb"), "MB"),
            (
                "cpu",
                "CPU time",
                self._before.cpu_seconds + self.cpu_seconds,
                job.get("cpu_limit_seconds"),
                "s",
            ),
        )
        for kind, what, used, limit, unit in limits:
            if limit and used > limit:
                return Verdict("failed", f"Exceeded the {what} limit of {limit} {unit}", kind)
        return self._flood() or self._workspace.log_fault(_LOG_PATIENCE_SECONDS)

    def look(self) -> Callable[[], object]:
        tree = self._tree
        if self._is_first and tree.access.uid is None:
            # Only now, so that a short job pays nothing for it.
            tree.cgroup = make_cgroup(self._context.cgroups, self._job)
        self._is_first = False
        return partial(self._measure, tree.roots, tree.reaped_cpu_seconds)

    def judge(self) -> None:
        hogs = self._hog_bytes and self._disk_bytes >= self._hog_bytes
        if verdict := self.excess() or (Verdict("lost", scratch_faults.FULL) if hogs else None):
            self._on_excess(verdict)
            return
        pause = self._pause_seconds = min(1.5 * self._pause_seconds, _USUAL_SECONDS)
        now_bytes = self._peak_bytes + self._log_bytes
        if now_bytes < self._last_bytes + 4 * MB:
            pause = max(pause, min(self._rest(self._cost_seconds), _LONGEST_SECONDS))
        if limit := self._job.get("cpu_limit_seconds"):
            left = limit - self._before.cpu_seconds - self.cpu_seconds
            pause = min(pause, max(_FIRST_SECONDS, left / self._job["cores"]))
        self._last_bytes = now_bytes
        self._context.sampler.add(self, max(pause, self._cost_seconds / _MOST))

    def _rest(self, cost_seconds: float) -> float:
        return cost_seconds * len(self._context.sampler) / _BUDGET

    def _flood(self) -> Verdict | None:
        most = max(_FLOOD_FACTOR * self._context.log_limit_bytes, _SMALLEST_FLOOD_BYTES)
        self._log_bytes = 0
        for kind, descriptor in self._workspace.logs.items():
            self._log_bytes += (size := os.fstat(descriptor).st_size)
            if size > most:
                name, limit = self._workspace.log_names[kind], size_in_words(self._context.log_limit_bytes)
                return Verdict("failed", f"Flooded the log {name}, far beyond the limit of {limit}")
        return None

    def _kernel_peak_bytes(self) -> int:
        """The kernel's figure for a child starts at the pilot's own, so up to there it is only a bound."""
        largest = self._tree.largest_process_kb
        is_own = largest and largest > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + 1024
        return 1024 * largest if is_own else 0

    def _measure(self, roots: list[int], reaped_cpu_seconds: float) -> None:
        """In a thread, since a large folder or memory map takes long to read."""
        began, began_at, tree = time.thread_time(), time.monotonic(), self._tree
        members = procfs.with_descendants(roots)
        if tree.access.is_launched and tree.status is not None:
            # They may be the next payload's already.
            return
        self._check_room()
        counts_disk = self._hog_bytes or (self._job.get("disk_mb") and began_at >= self._disk_due)
        sample = tree.access.sample(members, self._workspace.counted if counts_disk else [])
        self._cpu_seconds = max(self._cpu_seconds, reaped_cpu_seconds + sample.cpu_seconds)
        self._peak_bytes = max(self._peak_bytes, sample.peak_bytes)
        if counts_disk or sample.disk_bytes:
            self._disk_bytes = sample.disk_bytes
        if counts_disk:
            rest = min(self._rest(sample.disk_cost_seconds), _LONGEST_DISK_SECONDS)
            self._disk_due = began_at + max(rest, sample.disk_cost_seconds / _MOST)
        if tree.cgroup:
            if tree.access.uid is None:
                tree.cgroup.enrol(members[tree.access.helpers :])
            self._peak_bytes = max(self._peak_bytes, tree.cgroup.used_bytes())
            self.burst()
        own_disk_seconds = sample.disk_cost_seconds if tree.access.uid is None else 0.0
        self._cost_seconds = time.thread_time() - began - own_disk_seconds + sample.helper_cost_seconds
        self.is_slow = self.is_slow or max(self._cost_seconds, sample.disk_cost_seconds) > _SLOW_SECONDS

    def _check_room(self) -> None:
        """On a full disk, a payload that holds much of it is stopped so that the others can go on."""
        with contextlib.suppress(OSError):
            disk = os.statvfs(self._workspace.root)
            is_full = disk.f_bavail * disk.f_frsize < MB
            self._hog_bytes = int(scratch_faults.HOG_SHARE * disk.f_blocks * disk.f_frsize) if is_full else 0
