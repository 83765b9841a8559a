"""When the batch system will kill this pilot, as far as a worker can tell."""

from __future__ import annotations

import logging
import os
import re
import resource
import time
from collections.abc import Iterator, Mapping

from dirac_wms.pilot.host.node import text_of

log = logging.getLogger(__name__)

_SQUEUE_SECONDS = 10


def earliest(environment: Mapping[str, str], cores: int) -> tuple[float, str] | None:
    """Seconds from now, and who says so. A deadline in the past is left over from some other job."""
    now = time.time()
    ahead = [(end - now, source) for end, source in _deadlines(environment, cores) if end > now]
    return min(ahead, default=None)


def _deadlines(environment: Mapping[str, str], cores: int) -> Iterator[tuple[float, str]]:
    if end := _number(environment.get("SLURM_JOB_END_TIME", "")):
        yield end, "Slurm"
    elif job := _number(environment.get("SLURM_JOB_ID", "")):
        yield time.time() + _slurm_seconds_left(job, environment), "Slurm"
    if wall := _number(environment.get("PBS_WALLTIME", "")):
        yield _began() + wall, "PBS"
    if ad := text_of(environment.get("_CONDOR_JOB_AD", "")):
        began = _attribute(ad, "JobCurrentStartDate") or _began()
        for name in ("AllowedJobDuration", "AllowedExecuteDuration", "MaxRuntime"):
            if wall := _attribute(ad, name):
                yield began + wall, f"HTCondor's {name}"
    yield _attribute(text_of(environment.get("_CONDOR_MACHINE_AD", "")), "GLIDEIN_ToDie"), "HTCondor's slot"
    if folder := environment.get("JOBFEATURES"):
        yield _number(text_of(f"{folder}/shutdowntime_job")), "JOBFEATURES"
        if wall := _number(text_of(f"{folder}/wall_limit_secs")):
            yield (_number(text_of(f"{folder}/jobstart_secs")) or _began()) + wall, "JOBFEATURES"
    if folder := environment.get("MACHINEFEATURES"):
        yield _number(text_of(f"{folder}/shutdowntime")), "MACHINEFEATURES"
    # Elsewhere the limit is on each process alone, and says nothing of the pilot's life.
    if "SGE_JOB_SPOOL_DIR" in environment or "LSB_JOBID" in environment:
        cpu_seconds = resource.getrlimit(resource.RLIMIT_CPU)[0]
        if cpu_seconds != resource.RLIM_INFINITY:
            yield time.time() + cpu_seconds / max(1, cores), "the limit on CPU time"


def _slurm_seconds_left(job: int, environment: Mapping[str, str]) -> float:
    """Slurm 22.05 sets no SLURM_JOB_END_TIME. With no limit or no answer, this is far in the past."""
    import subprocess

    words = ["squeue", "--noheader", f"--jobs={job}", "--format=%L"]
    try:
        said = subprocess.run(
            words, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SQUEUE_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        log.info("Slurm doesn't say how much time is left: %s", error)
        said = b""
    if not (match := re.search(rb"^\s*(?:(\d+)-)?(?:(\d+):)?(\d+):(\d\d)\s*$", said, re.MULTILINE)):
        return -86400
    days, hours, minutes, seconds = map(int, match.groups(b"0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _began() -> float:
    """The batch script became this process, so its start is before the site's set-up."""
    fields = text_of("/proc/self/stat").rpartition(")")[2].split()
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[19]) / os.sysconf("SC_CLK_TCK")
    return time.time() - max(0.0, age)


def _attribute(ad: str, name: str) -> int:
    match = re.search(rf"^{name}\s*=(.*)$", ad, re.MULTILINE | re.IGNORECASE)
    return _number(match[1]) if match else 0


def _number(text: str) -> int:
    """0 for anything but a whole number."""
    return int(text) if re.fullmatch(r"\s*[0-9]{1,12}\s*", text) else 0
