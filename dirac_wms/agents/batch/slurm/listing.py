"""What squeue and the completion log say of jobs."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from dirac_wms.agents.batch.base import State, Status
from dirac_wms.agents.batch.errors import BatchError
from dirac_wms.agents.batch.runner import Result

# In a federation, a cluster's record of a job that a sibling has taken.
REVOKED = "REVOKED"

_HELD_STATES = ("REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_STATES = {
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_FED", *_HELD_STATES), State.QUEUED),
    **dict.fromkeys(("CONFIGURING", "RUNNING", "COMPLETING", "SUSPENDED", "STOPPED"), State.RUNNING),
    **dict.fromkeys(("RESIZING", "SIGNALING", "STAGE_OUT"), State.RUNNING),
    **dict.fromkeys(("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY"), State.ENDED),
    **dict.fromkeys(("NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "DEADLINE"), State.ENDED),
}
# Slurm has some 200 other reasons, and adds to them. `None` is for a job that it has yet to look at.
_FOR_CPUS = re.compile(r"(?:Resources|Priority|None)$|Nodes.required.for.job")
_STUCK = re.compile(
    r"""
    JobHeld | JobHold | [ _]held
    # The request itself is outside a limit.
    | PerJob | PerNode | ^QOSMin | MaxMemPerLimit | ^(?:Partition|QOS|Association)TimeLimit
    | PartitionNodeLimit | PartitionConfig | BadConstraints | DeadLine
    # An allowance is spent. RunMinutes limits only what runs at once.
    | Grp\w*(?<!Run)Minutes | GrpWall
    # It names something that it may not use, or that is gone.
    | ^Invalid | NotAllowed | not.permitted | not.in.group | PartitionInactive | ReservationDeleted
    | DependencyNeverSatisfied | BurstBufferOperation
    """,
    re.VERBOSE,
)
_COLUMNS = "State:|,exit_code:|,Name:|,Reason:|,Partition:|"
_ROW = re.compile(r"(\d+)([+_][^|@]*|)(?:@([^|]*))?\|(\w+)\|([\d:]*)\|(.*)\|([^|]*)\|([^|]*)\|")
_EVENT = re.compile(r"JobId=(\d+) .*? Name=(.*) JobState=(\w+) .* ExitCode=([\d:]+)")


class Row(NamedTuple):
    number: str
    part: str  # such as `+1` of a heterogeneous job, or `_[1-99%5]` for the tasks of an array that wait
    cluster: str  # empty unless the listing was of named clusters
    state: str
    code: str
    name: str
    reason: str
    partitions: str

    def status(self) -> Status:
        return _status(batch_id(self.number, self.cluster), self.name, self.state, self.code, self.reason)

    def jobs_that_want_cpus(self) -> int:
        if self.state != "PENDING" or not _FOR_CPUS.match(self.reason):
            return 0
        if not self.part.startswith("_["):
            return 1
        # A long list of tasks is cut short, so this may be too few.
        spans, _, at_once = self.part.partition("%")
        tasks = sum(
            len(range(int(first), int(last or first) + 1, int(step or 1) or 1)) or 1
            for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", spans)
        )
        limit = re.match(r"\d+", at_once)
        return min(tasks, int(limit[0]) or tasks) if limit else tasks


def batch_id(number: str, cluster: str) -> str:
    """It holds the cluster, so that a later agent with other settings still finds the job."""
    return f"{number}@{cluster}" if cluster else number


def squeue_format(with_cluster: bool) -> str:
    return f"--Format=JobArrayID:{'@,Cluster:' if with_cluster else ''}|,{_COLUMNS}"


def rows(result: Result) -> Iterator[Row]:
    text, any_row = result.stdout, False
    # squeue exits with 0 when it doesn't know a column, or one of several clusters.
    if result.code or "error:" in result.stderr:
        raise BatchError(result.complaint)
    for line in text.splitlines():
        if row := _ROW.fullmatch(line.strip()):
            any_row = True
            yield Row(*row.groups(""))
    if not any_row and "|" in text:
        raise BatchError(result.complaint)


def ending(record: str) -> Status | None:
    """From a line of the completion log."""
    row = _EVENT.match(record)
    return _status(*row.groups()) if row and _STATES.get(row[3]) is State.ENDED else None


def _status(batch_id: str, name: str, word: str, code: str, why: str = "") -> Status:
    reason = word if why in ("", "None") else f"{word} ({why})"
    # squeue gives wait(2)'s status, and the log gives CODE:SIGNAL. A cancelled job shows 0 in both.
    exit_code = None
    if word in ("COMPLETED", "FAILED") and (parts := re.fullmatch(r"(\d+)(?::(\d+))?", code)):
        number, signal = (int(parts[1]), int(parts[2])) if parts[2] else divmod(int(parts[1]), 256)
        exit_code = None if signal or (word == "FAILED" and not number) else number
    state = _STATES.get(word, State.UNKNOWN)
    stuck = state is State.QUEUED and (word in _HELD_STATES or bool(_STUCK.search(why)))
    return Status(state, batch_id, name, reason, exit_code, stuck)
