"""Shares a pilot's cores, memory, disk and GPUs out among attempts."""

from __future__ import annotations

from dirac_wms.wire.messages import Assignment, Resources


class Slots:
    """An attempt is promised its share when it arrives, and takes it when it leaves the line."""

    def __init__(self, total: Resources, gpu_names: list[str]) -> None:
        self._unpromised = total.copy()
        self._untaken = total.copy()
        self._gpu_names = gpu_names

    @property
    def idle_cores(self) -> int:
        return self._untaken["cores"]

    def free(self) -> Resources:
        """What is left after every attempt held, never below 0."""
        left = self._unpromised
        return {
            "cores": max(0, left["cores"]),
            "memory_mb": max(0, left["memory_mb"]),
            "disk_mb": max(0, left["disk_mb"]),
            "gpus": max(0, left["gpus"]),
        }

    def promise(self, job: Assignment) -> None:
        _add(self._unpromised, job, -1)

    def fits(self, job: Assignment) -> bool:
        left = self._untaken
        return (
            job["cores"] <= left["cores"]
            and job.get("memory_mb", 0) <= left["memory_mb"]
            and job.get("disk_mb", 0) <= left["disk_mb"]
            and job.get("gpus", 0) <= left["gpus"]
        )

    def take(self, job: Assignment) -> list[str]:
        """Returns the GPUs that are now this job's alone."""
        _add(self._untaken, job, -1)
        return [self._gpu_names.pop(0) for _ in range(job.get("gpus", 0))]

    def release(self, job: Assignment, gpus: list[str] | None) -> None:
        """`gpus` is what `take` returned, or None if the job never took its share."""
        _add(self._unpromised, job, 1)
        if gpus is not None:
            _add(self._untaken, job, 1)
            self._gpu_names += gpus


def _add(amounts: Resources, job: Assignment, sign: int) -> None:
    amounts["cores"] += sign * job["cores"]
    amounts["memory_mb"] += sign * job.get("memory_mb", 0)
    amounts["disk_mb"] += sign * job.get("disk_mb", 0)
    amounts["gpus"] += sign * job.get("gpus", 0)
