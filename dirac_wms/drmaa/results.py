"""How a job stands, and how it ended, in DRMAA's terms."""

import signal
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from dirac_wms.core.states import State
from dirac_wms.drmaa.const import JobState

# To DRMAA, a program that ended by itself is done, whatever it ended with.
_BY_ITSELF = ("Exited with code", "Ended by signal")
_SYSTEM_HOLDS = ("Waiting until", "Waiting for job")
_PLAIN = {
    State.RUNNING: JobState.RUNNING,
    State.DONE: JobState.RUNNING,
    State.OUTPUTREADY: JobState.DONE,
    State.KILLED: JobState.FAILED,
}


class JobInfo(NamedTuple):
    jobId: str
    hasExited: bool
    hasSignal: bool
    terminatedSignal: str
    hasCoreDump: bool
    wasAborted: bool
    exitStatus: int
    resourceUsage: dict[str, str]


def state_of(record: Mapping[str, Any], not_before: int) -> str:
    state, reason = record["Status"], record["MinorStatus"]
    if state in _PLAIN:
        return _PLAIN[state]
    if state == State.FAILED:
        return JobState.DONE if reason.startswith(_BY_ITSELF) else JobState.FAILED
    is_early = time.time() < not_before
    by_user = reason == "Held on submission" or reason.partition(": ")[0].endswith(f" by {record['Owner']}")
    if state == State.SUSPENDED:
        return JobState.USER_SUSPENDED if by_user else JobState.SYSTEM_SUSPENDED
    if state == State.HELD and by_user:
        return JobState.USER_SYSTEM_ON_HOLD if is_early else JobState.USER_ON_HOLD
    if state == State.HELD or is_early or (state == State.READY and reason.startswith(_SYSTEM_HOLDS)):
        return JobState.SYSTEM_ON_HOLD
    return JobState.QUEUED_ACTIVE


def aborted(job_id: int, usage: Mapping[str, str] | None = None) -> JobInfo:
    return JobInfo(str(job_id), False, False, "", False, True, 0, dict(usage or {}))


def info_of(record: Mapping[str, Any], parameters: Mapping[str, Any]) -> JobInfo:
    """`parameters` are those of its last attempt."""
    name, code = parameters.get("Signal", ""), parameters.get("ExitCode")
    figures = {"submission_time": _seconds(f"{record['SubmissionDate']}T{record['SubmissionTime']}Z")}
    if code is not None:
        figures |= {
            "ru_wallclock": parameters["ExecutionTime"],
            "cpu": parameters["CPUConsumed"],
            "ru_maxrss": parameters["PeakMemory"] * 1024,
            "maxvmem": parameters["PeakMemory"] * 1024 * 1024,
            "exit_status": code,
            "signal": getattr(signal, name, code - 128) if name else 0,
        }
    for key, source in (("start_time", "StartTime"), ("end_time", "EndTime")):
        if source in parameters:
            figures[key] = _seconds(parameters[source])
    usage = {key: f"{value:.4f}" for key, value in figures.items()}
    # Programs take a job for a success unless it has an exit code, a signal or this flag against it.
    if code is None or (not code and not name and state_of(record, 0) == JobState.FAILED):
        return aborted(record["JobID"], usage)
    dumped = bool(name) and parameters.get("CoreDumped") is True
    return JobInfo(
        str(record["JobID"]), not name, bool(name), name, dumped, False, 0 if name else code, usage
    )


def _seconds(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()
