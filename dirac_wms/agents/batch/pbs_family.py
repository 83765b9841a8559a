"""What PBS Pro and Torque share: the commands' names, the directives' form and most job states."""

import abc
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from dirac_wms.agents.batch import qstat
from dirac_wms.agents.batch.base import SCRIPT_NAME, BatchJob, JobRef, NoOptions, State, Status
from dirac_wms.agents.batch.command_line import Command, hours_minutes_seconds
from dirac_wms.agents.batch.errors import BatchError
from dirac_wms.agents.batch.runner import Result
from dirac_wms.agents.batch.spooling import SYSTEM_LOG_NAME, SpoolingSystem, overridden, raise_if_reply_lost
from dirac_wms.agents.settings import CeSettings

# qstat asks the server once for each id, so beyond this many it is cheaper to list every job.
MAX_IDS = 500
_STATES = {
    **dict.fromkeys("QHWT", State.QUEUED),
    **dict.fromkeys("RESUB", State.RUNNING),
    **dict.fromkeys("CFX", State.ENDED),
}
_FULL_ID = re.compile(r"\d+\.[\w.-]*[A-Za-z][\w.@-]*")
_BARE_ID = re.compile(r"\d+")
_GONE = re.compile(r"Unknown Job Id|Job has finished|nonexistent job id|invalid for state of job", re.I)
_FINISHED = re.compile(r"^qstat: (\d\S*) Job has finished", re.MULTILINE)
_OTHER_FORMAT = re.compile(r"job_state|^Job id |^\s*[{<]", re.MULTILINE | re.IGNORECASE)
_UNKNOWN_JOB_CODE = 153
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
        self._queue, at, server = settings.queue.partition("@")
        self._server = [at + server] if server else []
        # A job that handles TERM can exit with 0, and Torque keeps no sign that it was deleted.
        self._cancelled: set[str] = set()

    @abc.abstractmethod
    def resources(self, job: BatchJob) -> list[str]:
        """Each `name=value` for `-l`, but for wall time."""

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

    def status_commands(self, jobs: Sequence[JobRef]) -> list[Command]:
        ids = [job.batch_id for job in jobs]
        # -u would narrow the listing, but it turns -f off.
        return [Command(["qstat", "-f", *(ids if all(ids) and len(ids) <= MAX_IDS else self._server)])]

    def parse_status(self, result: Result) -> Iterable[Status]:
        complaints = re.findall(r"^qstat:.*|.*cannot connect.*", result.stderr, re.MULTILINE | re.IGNORECASE)
        # Slurm's qstat says nothing of an unknown job, and only exits with the same code.
        unexplained = not complaints and result.code not in (0, _UNKNOWN_JOB_CODE)
        if self.settings.account_map:
            # Without query_other_jobs. They then count as missing, and their own accounts are asked.
            complaints = [each for each in complaints if "Unauthorized Request" not in each]
        if unexplained or not all(map(_GONE.search, complaints)):
            raise BatchError(result.complaint)
        listing = result.stdout
        listed = [self._status(batch_id, attributes) for batch_id, attributes in qstat.jobs(listing)]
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
        self._cancelled.difference_update(job.name for job in jobs)

    def count_queued(self) -> int:
        result = self.runner.run(["qstat", "-q", *self._server])
        if result.code not in (0, _UNKNOWN_JOB_CODE):  # Slurm's always exits as if for an unknown job
            raise BatchError(result.complaint)
        if (count := qstat.waiting(result.stdout, self._queue)) is None:
            raise BatchError(f"qstat -q lists no queue {self._queue}".rstrip())
        return count

    def count_cpus(self) -> int:
        server = [word for name in self._server for word in ("-s", name[1:])]
        try:
            return qstat.cpus(self.runner.ask(["pbsnodes", "-a", *server]))
        except BatchError:  # some sites keep it from users
            return 0

    def id_key(self, batch_id: str) -> str:
        return batch_id.partition(".")[0]

    def _status(self, batch_id: str, attributes: Mapping[str, str]) -> Status:
        name, letter = attributes.get("Job_Name", ""), attributes.get("job_state", "")
        state, comment = _STATES.get(letter, State.UNKNOWN), attributes.get("comment", "")
        if state is State.UNKNOWN:
            return Status(state, batch_id, name, f"state {letter}")
        if letter == "H":
            return Status(state, batch_id, name, f"held: {comment}" if comment else "held")
        number = attributes.get("Exit_status") or attributes.get("exit_status", "")
        if state is not State.ENDED or not re.fullmatch(r"-?\d+", number):
            return Status(state, batch_id, name, comment)
        code = int(number)
        cause = f"signal {code - _SIGNALLED}" if code > _SIGNALLED else self.causes.get(code, "")
        if not cause and (name in self._cancelled or comment.endswith("terminated")):
            cause = "deleted"
        reason = f"exit status {code}: {cause}" if cause else f"exit status {code}"
        return Status(state, batch_id, name, reason, None if cause or code < 0 else code)


def _keys(directive: str) -> set[str]:
    """The options that it sets, and for `-l` the resources."""
    keys = set()
    for option, value in re.findall(r"(?:^|\s)(-[A-Za-z])\s*((?!-)\S*)", directive):
        names = (item.partition("=")[0] for item in value.strip("\"'").split(","))
        keys |= set(names) if option == "-l" else {option}
    return keys
