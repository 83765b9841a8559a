"""When the batch system will kill this pilot, as far as a worker can tell."""

from __future__ import annotations

import logging
import math
import os
import re
import resource
import time
from collections.abc import Callable, Iterator, Mapping

from dirac_wms.pilot.host.batch_facts import ad_value, feature, number, text_of

log = logging.getLogger(__name__)

_SQUEUE_SECONDS = 10
# Thousands of pilots may be asking one controller.
_ASK_SLURM_SECONDS = 600


class Deadlines:
    """A deadline that is already past at the start is left over from some other job."""

    def __init__(self, environment: Mapping[str, str], cores: int) -> None:
        self._environment = environment
        self.has_features = bool(environment.get("MACHINEFEATURES") or environment.get("JOBFEATURES"))
        self._began = _began()
        self._fixed = list(self._from_limits(cores))
        self._ads = list(self._from_ads())
        self._slurm: float = number(environment.get("SLURM_JOB_END_TIME", ""))
        self._asked_slurm_at = time.monotonic()
        if not self._slurm:
            self._ask_slurm(lambda _: None)
        self._stale = {each for each in self._all() if each[0] <= time.time()}

    def earliest(self) -> tuple[float, str]:
        """Seconds from now, perhaps infinite, and who says so. It reads the Machine/Job Features again."""
        end, source = min(set(self._all()) - self._stale, default=(math.inf, ""))
        return end - time.time(), source

    def refresh(self, on_spawn: Callable[[int], object]) -> None:
        """Reads the other sources that can change. It blocks."""
        self._ads = list(self._from_ads())
        if time.monotonic() >= self._asked_slurm_at + _ASK_SLURM_SECONDS:
            self._ask_slurm(on_spawn)

    def _all(self) -> list[tuple[float, str]]:
        found = (*self._fixed, *self._ads, (self._slurm, "Slurm"), *self._from_features())
        return [each for each in found if each[0]]

    def _from_limits(self, cores: int) -> Iterator[tuple[float, str]]:
        environment = self._environment
        if wall := number(environment.get("PBS_WALLTIME", "")):
            yield self._began + wall, "PBS"
        # Elsewhere the limit is on each process alone, and says nothing of the pilot's life.
        if "SGE_JOB_SPOOL_DIR" in environment or "LSB_JOBID" in environment:
            cpu_seconds = resource.getrlimit(resource.RLIMIT_CPU)[0]
            if cpu_seconds != resource.RLIM_INFINITY:
                yield time.time() + cpu_seconds / max(1, cores), "the limit on CPU time"

    def _from_ads(self) -> Iterator[tuple[float, str]]:
        job, slot = (text_of(self._environment.get(f"_CONDOR_{each}_AD", "")) for each in ("JOB", "MACHINE"))
        began = number(ad_value(job, "JobCurrentStartDate")) or self._began
        for name in ("AllowedJobDuration", "AllowedExecuteDuration", "MaxRuntime", "BatchRuntime"):
            if wall := number(ad_value(job, name)):
                yield began + wall, f"HTCondor's {name}"
        yield number(ad_value(slot, "GLIDEIN_ToDie")), "HTCondor's slot"

    def _from_features(self) -> Iterator[tuple[float, str]]:
        environment = self._environment
        yield feature(environment, "JOBFEATURES", "shutdowntime_job"), "JOBFEATURES"
        if wall := feature(environment, "JOBFEATURES", "wall_limit_secs"):
            yield (feature(environment, "JOBFEATURES", "jobstart_secs") or self._began) + wall, "JOBFEATURES"
        yield feature(environment, "MACHINEFEATURES", "shutdowntime"), "MACHINEFEATURES"

    def _ask_slurm(self, on_spawn: Callable[[int], object]) -> None:
        """With no answer, the last one stands."""
        self._asked_slurm_at = time.monotonic()
        if job := number(self._environment.get("SLURM_JOB_ID", "")):
            left = _slurm_seconds_left(job, self._environment, on_spawn)
            self._slurm = self._slurm if left is None else time.time() + left


def earliest(environment: Mapping[str, str], cores: int) -> tuple[float, str] | None:
    """Seconds from now, and who says so."""
    found = Deadlines(environment, cores).earliest()
    return found if found[0] < math.inf else None


def _slurm_seconds_left(
    job: int, environment: Mapping[str, str], on_spawn: Callable[[int], object]
) -> float | None:
    """Slurm 22.05 sets no SLURM_JOB_END_TIME, and no release changes it when the job's limit changes."""
    from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

    words = ["squeue", "--noheader", f"--jobs={job}", "--format=%L"]
    try:
        with Popen(words, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL) as process:
            on_spawn(process.pid)
            try:
                said = process.communicate(timeout=_SQUEUE_SECONDS)[0]
            finally:
                process.kill()
    except (OSError, TimeoutExpired) as error:
        log.info("Slurm doesn't say how much time is left: %s", error)
        return None
    if not (match := re.search(rb"^\s*(?:(\d+)-)?(?:(\d+):)?(\d+):(\d\d)\s*$", said, re.MULTILINE)):
        return math.inf if b"UNLIMITED" in said.split() else None
    days, hours, minutes, seconds = map(int, match.groups(b"0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _began() -> float:
    """The batch script became this process, so its start is before the site's set-up."""
    fields = text_of("/proc/self/stat").rpartition(")")[2].split()
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")
    return time.time() - max(0.0, age)
