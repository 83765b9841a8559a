"""IBM Spectrum LSF."""

import math
import re
from collections.abc import Iterable, Sequence

import msgspec

from dirac_wms.agents.batch.base import SCRIPT_NAME, BatchJob, JobRef, State, Status
from dirac_wms.agents.batch.command_line import Command
from dirac_wms.agents.batch.errors import BatchError
from dirac_wms.agents.batch.fixed_requests import NO_REQUEST, bounded, clock_seconds, last
from dirac_wms.agents.batch.lsf.queue import LsfQueue, megabytes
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

# Not PSUSP: one user's held jobs would keep the CE unavailable for as long as they stay.
_WAITING = ("PEND", "PROV", "WAIT")
# UNKWN and ZOMBI are left out: the host is unreachable, and the job may be running there.
_STATES = {
    **dict.fromkeys((*_WAITING, "PSUSP"), State.QUEUED),
    **dict.fromkeys(("RUN", "USUSP", "SSUSP"), State.RUNNING),
    **dict.fromkeys(("DONE", "EXIT", "PDONE", "PERR"), State.ENDED),
}
_FIELDS = "jobid stat exit_reason exit_code queue job_name pend_reason"
_BJOBS = ("bjobs", "-noheader", "-o", f"{_FIELDS} delimiter='|'")
_ROW = re.compile(r"^ *(\d+)\|(\w+)" + r"\|([^|\n]*)" * 4 + r"\|(.*)$", re.MULTILINE)
# Pending reasons that waiting won't cure.
_NEVER = re.compile(r"invalid or never satisfied|no longer satisfies", re.IGNORECASE)
# And those that keep a job from taking a free slot, so that it is in nobody's way.
_INELIGIBLE = re.compile(
    r"dependency condition|specified start time|job array has reached|(?<!host's )per-user job slot"
    r"|user has (reached|not enough)|user's groups has|job group has reached|limit defined on (user|project)",
    re.IGNORECASE,
)
_PER_TASK = re.compile(r"^\s*RESOURCE_RESERVE_PER_(TASK|SLOT) *= *[Yy]", re.MULTILINE)
# Never 0, which to bkill means all of the user's jobs.
_SUBMITTED = re.compile(r"Job <([1-9]\d*)> is submitted to ")
_NOTHING = re.compile(r"No (\w+ )?job found|Job <\d+> is not found")
_HARMLESS = re.compile(r"already finished|No matching job|is not found|is being (terminated|signaled)", re.I)


class Options(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    memory_per_core: bool | None = None  # whether it is reserved for each task; None asks bparams
    script_as_argument: bool = False  # for a site with LSB_BSUB_PARSE_SCRIPT=Y


class System(SpoolingSystem[Options]):
    options_type = Options
    prefix = "#BSUB"
    max_node_groups = 16

    def __init__(self, settings: CeSettings) -> None:
        # bsub would retry for ever at the limit on pending jobs, and be ended before it had said so.
        environment = {"LSB_NTRIES": "1", **settings.environment}
        super().__init__(_within_directives(msgspec.structs.replace(settings, environment=environment)))
        self._queue_names = chosen_queue(settings)
        self._queue = LsfQueue(self.runner, self._queue_names)
        self._per_core = self.options.memory_per_core
        self.check_selectors(r"[\w.=!<>&|() -]+", "model==Gold6248 && bigmem")
        if any("-J" in _keys(directive) for directive in settings.directives):
            raise self.wrong("directives can't hold -J: the agent names each job")

    def directives(self, job: BatchJob) -> list[str]:
        ours = [f"-J {job.name}", f"-o {SYSTEM_LOG_NAME}", "-rn", '-env "none"', f"-n {job.cores}"]
        ours.append(f'-R "{self._requirement(job)}"')
        if job.memory_mb:
            # A limit for each process, or for all on a host. A bare number would be in the site's own unit.
            ours.append(f"-M {job.memory_mb}MB")
        if job.gpus:
            ours.append(f'-gpu "num={job.gpus}"')
        if job.seconds:
            hours, minutes = divmod(math.ceil(job.seconds / 60), 60)
            ours.append(f"-W {hours}:{minutes:02}")
        if self.settings.queue:
            ours.append(f"-q {self.settings.queue}")
        if self.settings.account:
            ours.append(f"-P {self.settings.account}")
        return overridden(ours, self.settings.directives, _keys)

    def submit_command(self, job: BatchJob) -> Command:
        if self.options.script_as_argument:
            return Command(["bsub", f"./{SCRIPT_NAME}"])
        return Command(["bsub"], self.script(job))

    def parse_submit(self, result: Result) -> str | None:
        if found := _SUBMITTED.search(result.stdout) or _SUBMITTED.search(result.stderr):
            return found[1]
        raise_if_reply_lost(result)
        return None

    def status_commands(self, jobs: Sequence[JobRef]) -> list[Command]:
        return [Command([*_BJOBS, "-a", "-u", "all"])]

    def parse_status(self, result: Result) -> Iterable[Status]:
        listing = result.stdout
        listed = [_status(*row.group(1, 2, 3, 4, 6, 7)) for row in _ROW.finditer(listing)]
        # Releases differ in how they exit when there is no job, so only their words count.
        nothing = _NOTHING.search(result.stderr) or (not listed and _NOTHING.search(listing))
        unexplained = result.code or (not listed and (listing + result.stderr).strip())
        if unexplained and not nothing:
            raise BatchError(result.complaint)
        return listed

    def cancel_command(self, ids: Sequence[str]) -> Command:
        return Command(["bkill", *ids])

    def is_harmless(self, complaint: str) -> bool:
        return bool(_HARMLESS.search(complaint))

    def count_listed(self, result: Result) -> int:
        queues = self._queue_names.split()
        waiting = [row for row in _ROW.finditer(result.stdout) if row[2] in _WAITING]
        eligible = [row for row in waiting if not (_INELIGIBLE.search(row[7]) or _NEVER.search(row[7]))]
        return sum(not queues or row[5] in queues for row in eligible)

    def count_queued(self) -> int:
        queues = self._queue_names.split()
        result = self.runner.run([*_BJOBS, "-u", "all", *(("-q", *queues) if len(queues) == 1 else ())])
        self.parse_status(result)  # which refuses a listing that failed
        return self.count_listed(result)

    def count_cpus(self) -> int:
        return self._queue.count_cpus()

    def longest_seconds(self) -> int:
        return self._queue.longest_seconds()

    def largest_node(self) -> Resources | None:
        return self._queue.largest_node()

    def _requirement(self, job: BatchJob) -> str:
        """One string, because LSF takes no second -R beside a compound one."""
        if not job.node_groups:
            return self._sections(job, "", "hosts=1", job.cores)
        terms = []
        for group in job.node_groups:
            processes = group["processes"]
            sections = self._sections(job, self.selector(group), f"ptile={processes}", processes)
            if len(job.node_groups) == 1:
                return sections
            terms.append(f"{group['nodes'] * processes}*{{{sections}}}")
        return " + ".join(terms)

    def _sections(self, job: BatchJob, selector: str, span: str, cores: int) -> str:
        select = f"select[{selector}] " if selector else ""
        usage = f" rusage[mem={self._reserved_mb(job, cores)}MB]" if job.memory_mb else ""
        return f"{select}span[{span}]{usage}"

    def _reserved_mb(self, job: BatchJob, cores: int) -> int:
        if self._per_core is None and cores > 1 and (said := self.runner.ask_if_able(["bparams", "-a"])):
            self._per_core = bool(_PER_TASK.search(said))
        return math.ceil(job.memory_mb / cores) if self._per_core else job.memory_mb


def _within_directives(settings: CeSettings) -> CeSettings:
    def value(option: str) -> str:
        return last(rf"""(?<!\S){option}\s+["']?([^\s"']+)""", " ".join(settings.directives))

    memory_mb = gpus = None
    if limit := value("-M"):
        # A bare number is in a unit that only the site knows.
        size = re.match(r"(\d+(?:\.\d+)?)([KMGTP])", limit.upper())
        memory_mb = int(megabytes(size[1], size[2])) if size else NO_REQUEST
    if request := value("-gpu"):
        count = last(r"\bnum=(\d+)\b(?!/task)", request)
        gpus = int(count) if count else settings.gpus or 1
    minutes = clock_seconds(value("-W").partition("/")[0])
    cores = int(last(r"^\d+", value("-n")) or 0)
    return bounded(settings, seconds=60 * minutes, cores=cores, memory_mb=memory_mb, gpus=gpus)


def _status(batch_id: str, word: str, cause: str, code: str, name: str, pending: str) -> Status:
    state, cause = _STATES.get(word, State.UNKNOWN), cause.strip("- ")
    if state is State.QUEUED:
        reason = ": ".join(filter(None, [word, pending.strip("-; ")]))
        stuck = word == "PSUSP" or bool(_NEVER.search(pending))
        return Status(state, batch_id, name.strip(), reason, stuck=stuck)
    exit_code = None
    if state is State.ENDED and not cause:
        exit_code = int(code) if code.isdecimal() else 0 if word == "DONE" else None
    return Status(state, batch_id, name.strip(), cause or word, exit_code)


def _keys(directive: str) -> set[str]:
    """The options that it sets. LSF merges the -R that it is given, so none replaces another."""
    unquoted = re.sub(r"\"[^\"]*\"|'[^']*'", "", directive)
    return {word for word in unquoted.split() if word.startswith("-")} - {"-R"}
