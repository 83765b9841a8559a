"""Slurm, through sbatch, squeue, scancel, sinfo and its completion log."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dirac_wms.agents.batch.base import LOG_NAME, SCRIPT_NAME, BatchJob, JobRef, NoOptions, State, Status
from dirac_wms.agents.batch.command_line import Command, CommandLineSystem
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.batch.runner import Result
from dirac_wms.agents.settings import CeSettings
from dirac_wms.wire.messages import NodeGroup

_STATES = {
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD"), State.QUEUED),
    **dict.fromkeys(("CONFIGURING", "RUNNING", "COMPLETING", "SUSPENDED", "STOPPED"), State.RUNNING),
    **dict.fromkeys(("RESIZING", "SIGNALING", "STAGE_OUT"), State.RUNNING),
    **dict.fromkeys(("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY"), State.ENDED),
    **dict.fromkeys(("NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "DEADLINE"), State.ENDED),
}
# JobArrayID is squeue's %i, which shows a heterogeneous job's parts as 12+0 and 12+1.
_COLUMNS = "JobArrayID:|,State:|,exit_code:|,Name:|,Reason:|,Partition:|"
_SQUEUE = ("squeue", "-ahr", f"--Format={_COLUMNS}")
_ROW = re.compile(r"(\d+)(?:[+_][^|]*)?\|(\w+)\|([\d:]*)\|(.*)\|([^|]*)\|([^|]*)\|")
_EVENT = re.compile(r"JobId=(\d+) .*? Name=(.*) JobState=(\w+) .* ExitCode=([\d:]+)")
_SUBMITTED = re.compile(r"^Submitted batch job (\d+)", re.MULTILINE)
# The controller may have acted on a request whose answer was lost.
_UNANSWERED = re.compile(r"timed out|Zero Bytes|Unexpected message|receive failure|Connection reset", re.I)
_HARMLESS = re.compile(r"Invalid job id specified|already completing or completed|already finished")
_NOT_WAITING_FOR_CPUS = ("JobHeld", "Dependency", "BeginTime")


class _Partition(NamedTuple):
    name: str
    cpus: int
    seconds: int


class System(CommandLineSystem[NoOptions]):
    """Several node groups make a heterogeneous job."""

    options_type = NoOptions
    prefix = "#SBATCH"
    max_node_groups = 16

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(settings)
        self._queues = set(filter(None, settings.queue.split(",")))

    def directives(self, job: BatchJob) -> list[str]:
        lines: list[str] = []
        for group in job.node_groups or (None,):
            lines += ["hetjob"] if lines else []
            lines += self._component(job, group)
        return lines

    def prologue(self, job: BatchJob) -> list[str]:
        # srun would inherit --export=NONE, and start the job's other processes with no variables at all.
        return [*super().prologue(job), *(["export SLURM_EXPORT_ENV=ALL"] if job.node_groups else [])]

    def submit_command(self, job: BatchJob) -> Command:
        # Only an argument outranks the account's SBATCH_ variables.
        return Command(["sbatch", f"--job-name={job.name}", "--export=NONE", SCRIPT_NAME])

    def parse_submit(self, result: Result) -> str | None:
        if found := _SUBMITTED.findall(result.stdout):
            return str(found[-1])
        if _UNANSWERED.search(result.stderr):
            raise Uncertain(result.complaint)
        return None

    def status_commands(self, jobs: Sequence[JobRef]) -> list[Command]:
        return [Command([*_SQUEUE, "--states=all"])]

    def parse_status(self, result: Result) -> Iterable[Status]:
        return (_status(row[1], row[4], row[2], row[3], row[5]) for row in _rows(result))

    def cancel_command(self, ids: Sequence[str]) -> Command:
        return Command(["scancel", *ids])

    def is_harmless(self, complaint: str) -> bool:
        return bool(_HARMLESS.search(complaint))

    def count_listed(self, result: Result) -> int | None:
        # The default partition isn't known until the first count.
        return self._waiting(result) if self._queues else None

    def count_queued(self) -> int:
        self._queues = self._queues or {each.name for each in self._partitions()}
        return self._waiting(self.runner.run([*_SQUEUE, "--states=PENDING"]))

    def _waiting(self, result: Result) -> int:
        pending = (row for row in _rows(result) if row[2] == "PENDING")
        here = (row for row in pending if not self._queues or self._queues.intersection(row[6].split(",")))
        return sum(not row[5].startswith(_NOT_WAITING_FOR_CPUS) for row in here)

    def count_cpus(self) -> int:
        return sum(each.cpus for each in self._partitions())

    def longest_seconds(self) -> int:
        return min((each.seconds for each in self._partitions() if each.seconds), default=0)

    def find_event_log(self) -> str:
        if self.settings.event_log:
            return self.settings.event_log
        try:
            config = self.runner.ask(["scontrol", "show", "config"])
        except Rejected:
            return ""
        values = dict(re.findall(r"^(JobComp\w+) *= (.*)", config, re.MULTILINE))
        # It is written on the controller, and a login node often has no view of it.
        with contextlib.suppress(BatchError):
            path = str(values.get("JobCompLoc", ""))
            if values.get("JobCompType") == "jobcomp/filetxt" and self.runner.size(path) is not None:
                return path
        return ""

    def parse_event(self, record: str) -> Status | None:
        row = _EVENT.match(record)
        return _status(*row.groups()) if row and _STATES.get(row[3]) is State.ENDED else None

    def _component(self, job: BatchJob, group: NodeGroup | None) -> list[str]:
        if group:
            size = [f"--nodes={group['nodes']}", f"--ntasks-per-node={group['processes']}"]
        else:
            size = ["--nodes=1", "--ntasks=1", f"--cpus-per-task={job.cores}"]
        asked = {
            "constraint": _quote(self.selector(group)) if group else "",
            "mem": job.memory_mb and f"{job.memory_mb}M",
            "gres": job.gpus and f"gpu:{job.gpus}",
            "time": math.ceil(job.seconds / 60),
            "partition": _quote(self.settings.queue),
            "account": _quote(self.settings.account),
        }
        # Disk isn't asked for: --tmp is refused wherever nodes declare no TmpDisk, as most don't.
        return [
            *size,
            *(f"--{name}={value}" for name, value in asked.items() if value),
            *self.settings.directives,
            f"--job-name={job.name}",
            f"--chdir={_quote(self.workdir(job))}",
            f"--output={LOG_NAME}",
            "--no-requeue",
            "--export=NONE",
        ]

    def _partitions(self) -> list[_Partition]:
        """Those of `queue`, or the default one."""
        listing = self.runner.ask(["sinfo", "-ah", "--format=%P|%C|%l"])
        rows = re.findall(r"^(\S+?)(\*?)\|\d+/\d+/\d+/(\d+)\|(\S+)$", listing, re.MULTILINE)
        named = self.settings.queue.split(",")
        return [
            _Partition(name, int(cpus), _seconds(limit))
            for name, default, cpus, limit in rows
            if name in named or (default and not self.settings.queue)
        ]


def _rows(result: Result) -> Iterator[re.Match[str]]:
    text, any_row = result.stdout, False
    # squeue exits with 0 when it doesn't know a column.
    if result.code or "error:" in result.stderr:
        raise BatchError(result.complaint)
    for line in text.splitlines():
        if row := _ROW.fullmatch(line.strip()):
            any_row = True
            yield row
    if not any_row and "|" in text:
        raise BatchError(result.complaint)


def _status(batch_id: str, name: str, word: str, code: str, why: str = "") -> Status:
    reason = word if why in ("", "None") else f"{word} ({why})"
    # squeue gives wait(2)'s status, and the log gives CODE:SIGNAL. A cancelled job shows 0 in both.
    exit_code = None
    if word in ("COMPLETED", "FAILED") and (parts := re.fullmatch(r"(\d+)(?::(\d+))?", code)):
        number, signal = (int(parts[1]), int(parts[2])) if parts[2] else divmod(int(parts[1]), 256)
        exit_code = None if signal or (word == "FAILED" and not number) else number
    return Status(_STATES.get(word, State.UNKNOWN), batch_id, name, reason, exit_code)


def _quote(text: str) -> str:
    """As sbatch reads a directive, where a backslash escapes inside quotes too."""
    if re.fullmatch(r"[\w/.,+=@:-]*", text):
        return text
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def _seconds(limit: str) -> int:
    """From [[DAYS-]HOURS:]MINUTES:SECONDS. Anything else, such as `infinite`, is 0."""
    parts = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", limit)
    units = (86400, 3600, 60, 1)
    return (
        sum(int(part or 0) * unit for part, unit in zip(parts.groups(), units, strict=True)) if parts else 0
    )
