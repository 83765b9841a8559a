"""What PBS Pro and Torque share: the commands' names, the directives' form and most job states."""

import abc
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from dirac_wms.agents.batch.base import SCRIPT_NAME, BatchJob, JobRef, Load, NoOptions, State, Status
from dirac_wms.agents.batch.command_line import Command, chunks, hours_minutes_seconds
from dirac_wms.agents.batch.competing_jobs import competing
from dirac_wms.agents.batch.errors import BatchError
from dirac_wms.agents.batch.fixed_requests import bounded, clock_seconds
from dirac_wms.agents.batch.pbs import qstat
from dirac_wms.agents.batch.pbs.queue import PbsQueue
from dirac_wms.agents.batch.runner import Result
from dirac_wms.agents.batch.spooling import (
    SYSTEM_LOG_NAME,
    SpoolingSystem,
    chosen_queue,
    overridden,
    raise_if_reply_lost,
)
from dirac_wms.agents.settings import CeSettings
from dirac_wms.wire.messages import Resources

# qstat asks the server once for each id, so beyond this many it is cheaper to list every job.
MAX_IDS = 500
_STATES = {
    **dict.fromkeys("QHWT", State.QUEUED),
    **dict.fromkeys("RESUB", State.RUNNING),
    **dict.fromkeys("CFX", State.ENDED),
}
_FULL_ID = re.compile(r"\d+\.[\w.-]*[A-Za-z][\w.@-]*")
_OPTION = re.compile(r"(?:^|\s)(-[A-Za-z])\s*((?!-)\S*)")
_BARE_ID = re.compile(r"\d+")
_GONE = re.compile(r"Unknown Job Id|Job has finished|nonexistent job id|invalid for state of job", re.I)
_FINISHED = re.compile(r"^qstat: (\d\S*) Job has finished", re.MULTILINE)
_OTHER_FORMAT = re.compile(r"job_state|^Job id |^\s*[{<]", re.MULTILINE | re.IGNORECASE)
# How the scheduler's comment starts when no node or limit would ever admit a job.
_NEVER = "Can Never Run"
_SIGNALLED = 256


class PbsFamily(SpoolingSystem[NoOptions]):
    options_type = NoOptions
    prefix = "#PBS"
    max_node_groups = 16
    # By negative exit status, why the system ended a job.
    causes: ClassVar[Mapping[int, str]]

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(settings)
        for directive in settings.directives:
            if fixed := _keys(directive) & {"-N", "-J", "-t"}:
                raise self.wrong(f"directives can't hold {min(fixed)}: the agent names each single job")
        asked = dict(item for directive in settings.directives for item in _resources(directive))
        self.settings = self.within(
            bounded(settings, seconds=clock_seconds(asked.get("walltime", ""))), asked
        )
        self._queue = PbsQueue(self.runner, chosen_queue(settings))
        # The names of our own jobs that wait their turn.
        self._waiting: set[str] = set()
        # A job that handles TERM can exit with 0, and Torque keeps no sign that it was deleted.
        self._cancelled: set[str] = set()

    @abc.abstractmethod
    def resources(self, job: BatchJob) -> list[str]:
        """Each `name=value` for `-l`, but for wall time."""

    @abc.abstractmethod
    def within(self, settings: CeSettings, asked: Mapping[str, str]) -> CeSettings:
        """The settings, given the resources that the site's own directives ask for."""

    def directives(self, job: BatchJob) -> list[str]:
        ours = [f"-N {job.name}", "-m n", *(f"-l {resource}" for resource in self.resources(job))]
        if job.seconds:
            ours.append(f"-l walltime={hours_minutes_seconds(job.seconds)}")
        if self.settings.queue:
            ours.append(f"-q {self.settings.queue}")
        if self.settings.account:
            ours.append(f"-A {self.settings.account}")
        return overridden(ours, self.settings.directives, _keys)

    def submit_command(self, job: BatchJob) -> Command:
        # Slurm's qsub honours these only as arguments.
        return Command(["qsub", "-r", "n", "-j", "oe", "-o", SYSTEM_LOG_NAME, SCRIPT_NAME])

    def parse_submit(self, result: Result) -> str | None:
        lines = {line.strip() for line in result.stdout.splitlines()}
        ids = set(filter(_FULL_ID.fullmatch, lines))
        if not ids and not result.code:
            ids = set(filter(_BARE_ID.fullmatch, lines))
        # If a banner has a line like an id too, the job is better found by its name.
        if len(ids) == 1:
            return ids.pop()
        raise_if_reply_lost(result)
        return None

    def submit(self, job: BatchJob) -> str:
        batch_id = super().submit(job)
        self._waiting.add(job.name)
        return batch_id

    def status(self, jobs: Sequence[JobRef]) -> list[Status]:
        found = dict(zip(jobs, super().status(jobs), strict=True))
        if not _by_id(jobs):
            # A server's listing omits the jobs that it has moved to another. Given an id, qstat follows it.
            absent = {job.batch_id: job for job in jobs if job.batch_id and found[job].state is State.MISSING}
            for ids in chunks(list(absent)):
                some = [absent[batch_id] for batch_id in ids]
                found.update(zip(some, super().status(some), strict=True))
        self._waiting.difference_update(job.name for job in jobs)
        self._waiting.update(
            job.name for job, it in found.items() if it.state is State.QUEUED and not it.stuck
        )
        return [found[job] for job in jobs]

    def status_commands(self, jobs: Sequence[JobRef]) -> list[Command]:
        wanted = [job.batch_id for job in jobs] if _by_id(jobs) else self._queue.at_server
        # -u would narrow the listing, but it turns -f off.
        return [Command(["qstat", "-f", *wanted])]

    def parse_status(self, result: Result) -> Iterable[Status]:
        complaints = re.findall(r"^qstat:.*|.*cannot connect.*", result.stderr, re.MULTILINE | re.IGNORECASE)
        # Slurm's qstat says nothing of an unknown job, and only exits with the same code.
        unexplained = not complaints and result.code not in (0, qstat.UNKNOWN_JOB_CODE)
        if self.settings.account_map:
            # Without query_other_jobs. They then count as missing, and their own accounts are asked.
            complaints = [each for each in complaints if "Unauthorized Request" not in each]
        if unexplained or not all(map(_GONE.search, complaints)):
            raise BatchError(result.complaint)
        listing = result.stdout
        listed = [
            self._status(batch_id, attributes) for batch_id, attributes in qstat.records("Job Id", listing)
        ]
        if not listed and _OTHER_FORMAT.search(listing):
            raise BatchError(f"qstat -f printed an unknown format: {listing[:200]!r}")
        finished = _FINISHED.findall(result.stderr)
        return [*listed, *(Status(State.ENDED, batch_id, reason="Job has finished") for batch_id in finished)]

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        self._cancelled.update(job.name for job in jobs)
        super().cancel(jobs)

    def cancel_command(self, ids: Sequence[str]) -> Command:
        return Command(["qdel", *ids])

    def is_harmless(self, complaint: str) -> bool:
        return bool(_GONE.search(complaint))

    def clean(self, jobs: Sequence[JobRef]) -> None:
        super().clean(jobs)
        for names in (self._cancelled, self._waiting):
            names.difference_update(job.name for job in jobs)

    def count_queued(self) -> int:
        return self._queue.count_waiting()

    def count_cpus(self) -> int:
        return self._queue.count_cpus()

    def load(self) -> Load:
        return competing(super().load(), self.settings, len(self._waiting), self._queue.idle_share)

    def longest_seconds(self) -> int:
        return self._queue.longest_seconds()

    def largest_node(self) -> Resources | None:
        return self._queue.largest_node()

    def id_key(self, batch_id: str) -> str:
        return batch_id.partition(".")[0]

    def _status(self, batch_id: str, attributes: Mapping[str, str]) -> Status:
        name, letter = attributes.get("Job_Name", ""), attributes.get("job_state", "")
        state, comment = _STATES.get(letter, State.UNKNOWN), attributes.get("comment", "")
        if state is State.UNKNOWN:
            return Status(state, batch_id, name, f"state {letter}")
        if letter == "H":
            return Status(state, batch_id, name, f"held: {comment}" if comment else "held", stuck=True)
        if state is State.QUEUED:
            return Status(state, batch_id, name, comment, stuck=comment.startswith(_NEVER))
        number = attributes.get("Exit_status") or attributes.get("exit_status", "")
        if state is not State.ENDED or not re.fullmatch(r"-?\d+", number):
            return Status(state, batch_id, name, comment)
        code = int(number)
        cause = f"signal {code - _SIGNALLED}" if code > _SIGNALLED else self.causes.get(code, "")
        if not cause and (name in self._cancelled or comment.endswith("terminated")):
            cause = "deleted"
        reason = f"exit status {code}: {cause}" if cause else f"exit status {code}"
        return Status(state, batch_id, name, reason, None if cause or code < 0 else code)


def _by_id(jobs: Sequence[JobRef]) -> bool:
    return len(jobs) <= MAX_IDS and all(job.batch_id for job in jobs)


def _keys(directive: str) -> set[str]:
    """The options that it sets, and for `-l` the resources."""
    options = {option for option, _ in _OPTION.findall(directive)}
    return options - {"-l"} | {name for name, _ in _resources(directive)}


def _resources(directive: str) -> list[tuple[str, str]]:
    lists = (re.sub("[\"']", "", value) for option, value in _OPTION.findall(directive) if option == "-l")
    return [item.partition("=")[::2] for each in lists for item in each.split(",")]


def first_node(request: str) -> dict[str, str]:
    """Of a `select` or `nodes`, such as `1:ncpus=4:mem=8gb+2:ncpus=1`. The script runs there."""
    return dict(part.partition("=")[::2] for part in request.partition("+")[0].split(":"))
