"""The common part of batch systems that are driven by commands, here or over SSH."""

import abc
import shlex
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from dirac_wms.agents.batch.base import (
    LOG_BYTES,
    LOG_NAME,
    SCRIPT_NAME,
    BatchJob,
    BatchSystem,
    JobRef,
    OptionsT,
    State,
    Status,
)
from dirac_wms.agents.batch.errors import BatchError, CutOff, LoginNeeded, Rejected, Uncertain
from dirac_wms.agents.batch.event_log import EventLog
from dirac_wms.agents.batch.runner import Result, Runner
from dirac_wms.agents.settings import CeSettings

_IDS_IN_A_COMMAND = 500
_WORK_FOLDER = "~/.dirac-wms/jobs"
_OVER = (State.ENDED, State.MISSING)


@dataclass(frozen=True, slots=True)
class Command:
    words: Sequence[str]
    stdin: str = ""


def hours_minutes_seconds(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def chunks(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    """Few enough for one command line."""
    return (ids[start : start + _IDS_IN_A_COMMAND] for start in range(0, len(ids), _IDS_IN_A_COMMAND))


class CommandLineSystem(BatchSystem[OptionsT]):
    """An adapter builds directives and argument lists, and parses output.

    For `count_queued`, `count_cpus` and anything else, it calls `self.runner.ask`.
    """

    shared_folder = True
    other_accounts = True
    # What starts a directive's line, such as `#SBATCH`.
    prefix: str
    # What ends a record of the event log.
    event_terminator: ClassVar[bytes] = b"\n"

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(settings)
        self.runner = Runner(settings)
        self._event_log: EventLog | None = None
        self._event_log_sought = False
        self._listed_count: tuple[int | None, float] = (None, 0.0)  # and when it gets too old

    @abc.abstractmethod
    def directives(self, job: BatchJob) -> list[str]:
        """Without the prefix, and with `settings.directives` where they override ours.

        They send both output streams to `log_path`, turn reruns off, and don't export the environment.
        """

    @abc.abstractmethod
    def submit_command(self, job: BatchJob) -> Command:
        """It runs in the working directory, which holds `job_files`."""

    @abc.abstractmethod
    def parse_submit(self, result: Result) -> str | None:
        """The id, from any line. It may raise Uncertain for a complaint that leaves the outcome open."""

    @abc.abstractmethod
    def status_commands(self, jobs: Sequence[JobRef]) -> list[Command]:
        """Best is one, for everyone's jobs or those of `owners`. It must find by name a job with no id."""

    @abc.abstractmethod
    def parse_status(self, result: Result) -> Iterable[Status]:
        """Each listed job, with its id and name. Raises BatchError unless those left out are really gone."""

    @abc.abstractmethod
    def cancel_command(self, ids: Sequence[str]) -> Command: ...

    @abc.abstractmethod
    def is_harmless(self, complaint: str) -> bool:
        """Whether this line from a cancel that failed says only that a job is ending or already gone."""

    def cancel_commands(self, listed: Sequence[tuple[JobRef, Status]]) -> list[Command]:
        """For jobs that a listing has just shown under their own names."""
        return [self.cancel_command(ids) for ids in chunks([job.batch_id for job, _ in listed])]

    def count_listed(self, result: Result) -> int | None:
        """`count_queued` from a status command that lists everyone's jobs, which then saves a command."""
        return None

    def find_event_log(self) -> str:
        """Its path on the system's side, or nothing. An adapter that has `parse_event` overrides this."""
        return ""

    def parse_event(self, record: str) -> Status | None:
        return None

    def job_files(self, job: BatchJob) -> dict[str, str]:
        """By name, the texts to write in the working directory."""
        return {SCRIPT_NAME: self.script(job)}

    def script(self, job: BatchJob) -> str:
        directives = self.directives(job)
        for directive in directives:
            if not directive.isprintable():
                raise Rejected(f"a directive must be one line of text, unlike {directive[:200]!r}")
        lines = [f"#!{self.settings.shell}", *(f"{self.prefix} {directive}" for directive in directives)]
        return "\n".join([*lines, *self.prologue(job), self.program(job)])

    def prologue(self, job: BatchJob) -> list[str]:
        """The script's first commands."""
        return [f"cd {shlex.quote(self.workdir(job))} || exit 1"]

    def workdir(self, job: BatchJob | JobRef) -> str:
        """The job's working directory, as the batch system sees it."""
        if not self.settings.copies_files:
            return str(job.folder)
        return f"{self.runner.absolute(self.settings.work_folder or _WORK_FOLDER)}/{job.name}"

    def log_path(self, job: BatchJob | JobRef) -> str:
        return f"{self.workdir(job)}/{LOG_NAME}"

    def owners(self, jobs: Sequence[JobRef]) -> list[str]:
        """The Unix accounts that these run as."""
        return sorted({job.unix_account or self.runner.user() for job in jobs})

    def preview(self, job: BatchJob) -> str:
        return self.script(job)

    def submit(self, job: BatchJob) -> str:
        try:
            folder, command = self.workdir(job), self.submit_command(job)
            texts = {name: text.encode() for name, text in self.job_files(job).items()}
            files = {path.name: path for path in job.files if str(path.parent) != folder}
            self.runner.place(folder, {**files, **texts}, job.unix_account)
        except (LoginNeeded, CutOff) as error:
            raise LoginNeeded(error.message) from None
        except BatchError as error:
            raise Rejected(error.message) from None
        self._listed_count = (None, 0.0)
        result = self._run(command, job.unix_account, folder)
        if batch_id := self.parse_submit(result):
            return batch_id
        # Silence with a code above 128 is how a shell reports a command that was killed.
        if result.code and (result.code <= 128 or result.stderr.strip() not in ("", "Killed", "Terminated")):
            raise Rejected(result.complaint)
        raise Uncertain(f"no job id in the reply of {result.complaint}")

    def status(self, jobs: Sequence[JobRef]) -> list[Status]:
        if not jobs:
            return []
        self._listed_count = (None, 0.0)
        listed, count = self._list(jobs, "")
        found, hidden = dict(zip(jobs, listed, strict=True)), False
        # A site may show each account only its own jobs, as Slurm's PrivateData does.
        absent = [job for job in jobs if job.unix_account and found[job].state is State.MISSING]
        for account, theirs in _by_account(absent).items():
            try:
                listed, _ = self._list(theirs, account)
            except Uncertain:
                raise
            except BatchError as error:
                # One account's lost sudo rule must not stop the others' jobs from being followed.
                listed = [Status(State.UNKNOWN, reason=error.message)] * len(theirs)
            found.update(zip(theirs, listed, strict=True))
            hidden |= any(each.state in (State.QUEUED, State.RUNNING) for each in listed)
        self.hides_jobs = hidden
        self._listed_count = (count, time.monotonic() + self.settings.poll_seconds)
        return [found[job] for job in jobs]

    def take_listed_count(self) -> int | None:
        (count, stale_at), self._listed_count = self._listed_count, (None, 0.0)
        return count if time.monotonic() < stale_at else None

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        complaints = []
        for account, theirs in _by_account([job for job in jobs if job.batch_id]).items():
            self._listed_count = (None, 0.0)
            try:
                # Ids are used again, after a wrap-around or the loss of the system's state.
                found = zip(theirs, self._list(theirs, account)[0], strict=True)
            except Uncertain:
                raise
            except BatchError as error:
                complaints.append(error.message)
                continue
            for command in self.cancel_commands([(job, it) for job, it in found if it.name == job.name]):
                result = self._run(command, account)
                lines = (result.stderr.strip() or result.stdout).strip().splitlines()
                if result.code and not (lines and all(self.is_harmless(line) for line in lines if line)):
                    complaints.append(result.complaint)
        if complaints:
            raise BatchError(complaints[0])

    def check_access(self) -> str:
        load = self.load()
        place = f" on {self.settings.ssh}" if self.settings.ssh else ""
        cpus = f" for {load.total_cpus} CPUs" if load.total_cpus else ""
        return f"{self.settings.type} answers {self.runner.user()}{place}: {load.queued} jobs wait{cpus}"

    def fetch_log(self, job: JobRef) -> str:
        data = self.runner.read(self.log_path(job), -LOG_BYTES, LOG_BYTES, job.unix_account)
        return (data or b"").decode(errors="replace")

    def clean(self, jobs: Sequence[JobRef]) -> None:
        if self.settings.copies_files:
            for account, theirs in _by_account(jobs).items():
                self.runner.remove([self.workdir(job) for job in theirs if job.name], account)

    def events(self) -> list[Status] | None:
        if not self._event_log_sought:
            if path := self.find_event_log():
                self._event_log = EventLog(self.runner, path, self.event_terminator)
            self._event_log_sought = True
        if self._event_log is None:
            return None
        return [event for record in self._event_log.read() if (event := self.parse_event(record))]

    def close(self) -> None:
        self.runner.close()

    def _list(self, jobs: Sequence[JobRef], account: str) -> tuple[list[Status], int | None]:
        """The status of each as that account sees it, and the queue's length if that shows too."""
        results = [self._run(ask, account) for ask in self.status_commands(jobs)]
        keys = [self._key(job.batch_id, job.name) for job in jobs]
        found = dict.fromkeys(keys, Status(State.MISSING))
        nameless: dict[str, Status] = {}
        for each in (each for result in results for each in self.parse_status(result)):
            if not each.name and each.state is State.ENDED:
                # Whichever job had that id last, ours isn't alive under it.
                nameless[self.id_key(each.batch_id)] = each
            for key in (self._key(each.batch_id, each.name), self._key("", each.name)):
                # Where a job is listed twice, as its parts or its runs, what is alive counts.
                if key in found and (each.state is not State.ENDED or found[key].state in _OVER):
                    found[key] = each
        listed = [found[key] if found[key].name else nameless.get(key[0], found[key]) for key in keys]
        return listed, self.count_listed(results[0]) if len(results) == 1 else None

    def _key(self, batch_id: str, name: str) -> tuple[str, str]:
        return batch_id and self.id_key(batch_id), name

    def _run(self, command: Command, account: str = "", cwd: str = "") -> Result:
        return self.runner.run(command.words, stdin=command.stdin.encode(), cwd=cwd, account=account)


def _by_account(jobs: Sequence[JobRef]) -> dict[str, list[JobRef]]:
    grouped: dict[str, list[JobRef]] = {}
    for job in jobs:
        grouped.setdefault(job.unix_account, []).append(job)
    return grouped
