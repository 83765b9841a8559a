"""IBM LoadLeveler."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec
from msgspec import Meta

from dirac_wms.agents.batch.base import LOG_NAME, SCRIPT_NAME, BatchJob, JobRef, State, Status
from dirac_wms.agents.batch.command_line import Command, hours_minutes_seconds
from dirac_wms.agents.batch.errors import BatchError, Rejected
from dirac_wms.agents.batch.fixed_requests import NO_REQUEST, bounded, clock_seconds, last
from dirac_wms.agents.batch.runner import Result
from dirac_wms.agents.batch.spooling import SpoolingSystem, overridden, raise_if_reply_lost
from dirac_wms.agents.settings import CeSettings

_STATES = {
    "I": (State.QUEUED, "Idle"),
    "D": (State.QUEUED, "Deferred"),
    "NQ": (State.QUEUED, "Not Queued"),  # DRMAA calls this and Vacated failures, but both may yet run
    "P": (State.QUEUED, "Pending"),
    "XP": (State.QUEUED, "Reject Pending"),
    "H": (State.QUEUED, "User Hold"),
    "S": (State.QUEUED, "System Hold"),
    "HS": (State.QUEUED, "User and System Hold"),
    "ST": (State.RUNNING, "Starting"),
    "R": (State.RUNNING, "Running"),
    "CK": (State.RUNNING, "Checkpointing"),
    "CP": (State.RUNNING, "Complete Pending"),
    "E": (State.RUNNING, "Preempted"),
    "EP": (State.RUNNING, "Preempt Pending"),
    "MP": (State.RUNNING, "Resume Pending"),
    "V": (State.RUNNING, "Vacated"),
    "VP": (State.RUNNING, "Vacate Pending"),
    "RP": (State.RUNNING, "Remove Pending"),
    "C": (State.ENDED, "Completed"),
    "CA": (State.ENDED, "Canceled"),
    "RM": (State.ENDED, "Removed"),
    "X": (State.ENDED, "Rejected"),
    "TX": (State.ENDED, "Terminated"),
    "NR": (State.ENDED, "Not Run"),
}
# The others are held, or beyond their owner's limit, and would keep the CE unavailable while nodes idle.
_WAITING = ("I", "P", "XP")
_LLQ = ("llq", "-r", "%id", "%jn", "%st", "%c")
_STEP = re.compile(r"^ *(\S+?\.\d+)\.\d+!(.*)!(\w+)!([^!\s]*) *$", re.MULTILINE)
_SUBMITTED = re.compile(r'The job "([\w.-]+\.\d+)"(?: with \d+ job steps)? has been submitted')
_NO_JOBS = "There is currently no job status to report"
_ERROR = re.compile(r"^ll\w+: \d{4}-\d{3} ", re.MULTILINE)
_STATEMENT = re.compile(r"(\w+) *= *\S.*")
# These would change what runs, or how the agent finds it.
_RESERVED = {"job_name", "executable", "arguments"}


class Options(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    gpu_resource: Annotated[str, Meta(pattern=r"\A\w+\Z")] = "GPUs"  # each site names its own


class System(SpoolingSystem[Options]):
    options_type = Options
    prefix = "# @"
    # A job step has one `requirements` for all its nodes.
    max_node_groups = 1

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(settings)
        self.check_selectors(r"[\w.-]+|\(.*\)", 'bigmem or (Arch == "ppc64")')
        self._statements = [each for directive in settings.directives for each in _statements(directive)]
        for statement in self._statements:
            if not _STATEMENT.fullmatch(statement) or _keys(statement) & {"queue"}:
                raise self.wrong(f"the directive {statement[:100]!r} must be `keyword = value`, and no queue")
            if reserved := _keys(statement) & _RESERVED:
                raise self.wrong(f"directives can't set {min(reserved)}: the agent does")
        statements = "\n".join(self._statements).lower()
        self.settings = bounded(
            settings,
            seconds=clock_seconds(last(r"(?m)^wall_clock_limit *= *([\d:]+)", statements)),
            memory_mb=NO_REQUEST if re.search(r"(?m)^resources *=", statements) else None,
        )

    def directives(self, job: BatchJob) -> list[str]:
        keywords = {
            "job_name": job.name,
            "output": LOG_NAME,
            "error": LOG_NAME,
            "notification": "never",
            "restart": "no",
            "class": self.settings.queue,
            "account_no": self.settings.account,
            "wall_clock_limit": hours_minutes_seconds(job.seconds) if job.seconds else "",
            **self._layout(job),
        }
        ours = [f"{keyword} = {value}" for keyword, value in keywords.items() if value]
        return [*overridden(ours, self._statements, _keys), "queue"]

    def submit_command(self, job: BatchJob) -> Command:
        return Command(["llsubmit", SCRIPT_NAME])

    def parse_submit(self, result: Result) -> str | None:
        if found := _SUBMITTED.search(result.stdout) or _SUBMITTED.search(result.stderr):
            return found[1]
        raise_if_reply_lost(result)
        return None

    def status_commands(self, jobs: Sequence[JobRef]) -> list[Command]:
        return [Command(_LLQ)]

    def parse_status(self, result: Result) -> Iterable[Status]:
        said = f"{result.stdout}\n{result.stderr}"
        listed = []
        for batch_id, name, code, _ in _STEP.findall(said):
            state, words = _STATES.get(code, (State.UNKNOWN, code))
            listed.append(Status(state, batch_id, name, words))
        if _ERROR.search(said) or not (_NO_JOBS in said or (listed and not result.code)):
            raise BatchError(result.complaint)
        return listed

    def cancel_command(self, ids: Sequence[str]) -> Command:
        return Command(["llcancel", *ids])

    def is_harmless(self, complaint: str) -> bool:
        return "Cancel command has been sent" in complaint

    def count_listed(self, result: Result) -> int:
        steps = _STEP.findall(result.stdout)
        return sum(code in _WAITING and self.settings.queue in ("", queue) for _, _, code, queue in steps)

    def count_queued(self) -> int:
        result = self.runner.run(_LLQ)
        self.parse_status(result)  # which refuses a listing that failed
        return self.count_listed(result)

    def count_cpus(self) -> int:
        try:
            machines = self.runner.ask(["llstatus", "-r", "%cpu", "%sta"])
        except BatchError:  # some sites keep it from users
            return 0
        return sum(map(int, re.findall(r"^(\d+)!(?:Idle|Run|Busy)", machines, re.MULTILINE)))

    def id_key(self, batch_id: str) -> str:
        # A host's name may be shortened. Each host counts its own jobs, but their names tell them apart.
        return batch_id.rpartition(".")[2]

    def _layout(self, job: BatchJob) -> dict[str, str]:
        each_node = [f"ConsumableMemory({job.memory_mb} mb)"] if job.memory_mb else []
        each_node += [f"{self.options.gpu_resource}({job.gpus})"] if job.gpus else []
        if not job.node_groups:
            return {"job_type": "serial", "resources": " ".join([f"ConsumableCpus({job.cores})", *each_node])}
        if len(job.node_groups) > 1:
            raise Rejected("a LoadLeveler job can have only one group of nodes")
        group = job.node_groups[0]
        selector = self.selector(group)
        return {
            "job_type": "parallel",
            "node": str(group["nodes"]),
            "tasks_per_node": str(group["processes"]),
            "resources": "ConsumableCpus(1)",
            "node_resources": " ".join(each_node),
            "requirements": selector if selector[:1] in ("", "(") else f'(Feature == "{selector}")',
        }


def _statements(directive: str) -> list[str]:
    """One `keyword = value`, or several in DRMAA's native form, `@keyword = value @keyword = value`."""
    text = directive.strip()
    return re.split(r"\s+@(?=\w+ *=)", text[1:].lstrip()) if text.startswith("@") else [text]


def _keys(statement: str) -> set[str]:
    return {statement.partition("=")[0].strip().lower()}
