"""IBM Spectrum LSF."""

import math
import re
from collections.abc import Iterable, Sequence

import msgspec

from dirac_wms.agents.batch.base import SCRIPT_NAME, BatchJob, JobRef, State, Status
from dirac_wms.agents.batch.command_line import Command
from dirac_wms.agents.batch.errors import BatchError
from dirac_wms.agents.batch.runner import Result
from dirac_wms.agents.batch.spooling import SYSTEM_LOG_NAME, SpoolingSystem, overridden, raise_if_reply_lost
from dirac_wms.agents.settings import CeSettings

# Not PSUSP: one user's held jobs would keep the CE unavailable for as long as they stay.
_WAITING = ("PEND", "PROV", "WAIT")
# UNKWN and ZOMBI are left out: the host is unreachable, and the job may be running there.
_STATES = {
    **dict.fromkeys((*_WAITING, "PSUSP"), State.QUEUED),
    **dict.fromkeys(("RUN", "USUSP", "SSUSP"), State.RUNNING),
    **dict.fromkeys(("DONE", "EXIT", "PDONE", "PERR"), State.ENDED),
}
_BJOBS = ("bjobs", "-noheader", "-o", "jobid stat exit_reason exit_code queue job_name delimiter='|'")
_ROW = re.compile(r"^ *(\d+)\|(\w+)\|([^|\n]*)\|([^|\n]*)\|(?:([^|\n]*)\|(?:.*\|)?)?(.*)$", re.MULTILINE)
# Never 0, which to bkill means all of the user's jobs.
_SUBMITTED = re.compile(r"Job <([1-9]\d*)> is submitted to ")
_NOTHING = re.compile(r"No (\w+ )?job found|Job <\d+> is not found")
_DOWN = re.compile(r"LSF is down|not responding|Cannot connect|Failed in an LSF library call", re.IGNORECASE)
_HARMLESS = re.compile(r"already finished|No matching job|is not found|is being (terminated|signaled)", re.I)


class Options(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    memory_per_core: bool = False  # for a site with RESOURCE_RESERVE_PER_TASK=Y
    script_as_argument: bool = False  # for a site with LSB_BSUB_PARSE_SCRIPT=Y


class System(SpoolingSystem[Options]):
    options_type = Options
    prefix = "#BSUB"
    max_node_groups = 16

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(settings)
        self.check_selectors(r"[\w.=!<>&|() -]+", "model==Gold6248 && bigmem")
        if any("-J" in _keys(directive) for directive in settings.directives):
            raise self.wrong("directives can't hold -J: the agent names each job")

    def directives(self, job: BatchJob) -> list[str]:
        ours = [f"-J {job.name}", f"-o {SYSTEM_LOG_NAME}", "-rn", '-env "none"', f"-n {job.cores}"]
        ours.append(f'-R "{self._requirement(job)}"')
        if job.memory_mb:
            fewest = min((group["processes"] for group in job.node_groups), default=job.cores)
            ours.append(f"-M {self._memory(job, fewest)}")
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
        listed = [_status(*row.group(1, 2, 3, 4, 6)) for row in _ROW.finditer(listing)]
        # Releases differ in how they exit when there is no job, so only their words count.
        nothing = _NOTHING.search(result.stderr) or (not listed and _NOTHING.search(listing))
        unexplained = result.code or (not listed and (listing.strip() or _DOWN.search(result.stderr)))
        if unexplained and not nothing:
            raise BatchError(result.complaint)
        return listed

    def cancel_command(self, ids: Sequence[str]) -> Command:
        return Command(["bkill", *ids])

    def is_harmless(self, complaint: str) -> bool:
        return bool(_HARMLESS.search(complaint))

    def count_listed(self, result: Result) -> int:
        rows = _ROW.finditer(result.stdout)
        return sum(row[2] in _WAITING and self.settings.queue in ("", row[5]) for row in rows)

    def count_queued(self) -> int:
        queue = ["-q", self.settings.queue] if self.settings.queue else []
        result = self.runner.run([*_BJOBS, "-u", "all", *queue])
        self.parse_status(result)  # which refuses a listing that failed
        return self.count_listed(result)

    def count_cpus(self) -> int:
        try:
            table = self.runner.ask(["bhosts", "-w"])
        except BatchError:  # some sites keep it from users
            return 0
        in_service = r"^\S+ +(?:ok|closed_(?:Full|Busy|Excl)) +\S+ +(\d+) "
        return sum(map(int, re.findall(in_service, table, re.MULTILINE)))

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
        usage = f" rusage[mem={self._memory(job, cores)}]" if job.memory_mb else ""
        return f"{select}span[{span}]{usage}"

    def _memory(self, job: BatchJob, cores: int) -> str:
        # A bare number would be in the site's own unit.
        return f"{math.ceil(job.memory_mb / (cores if self.options.memory_per_core else 1))}MB"


def _status(batch_id: str, word: str, cause: str, code: str, name: str) -> Status:
    state, cause = _STATES.get(word, State.UNKNOWN), cause.strip("- ")
    exit_code = None
    if state is State.ENDED and not cause:
        exit_code = int(code) if code.isdecimal() else 0 if word == "DONE" else None
    return Status(state, batch_id, name.strip(), cause or word, exit_code)


def _keys(directive: str) -> set[str]:
    """The options that it sets. LSF merges the -R that it is given, so none replaces another."""
    unquoted = re.sub(r"\"[^\"]*\"|'[^']*'", "", directive)
    return {word for word in unquoted.split() if word.startswith("-")} - {"-R"}
