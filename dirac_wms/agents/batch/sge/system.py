"""Grid Engine, through its commands and its accounting file."""

import dataclasses
import math
import re
import shlex
import time
from collections.abc import Iterable, Sequence
from typing import Annotated
from xml.etree.ElementTree import Element

import msgspec

from dirac_wms.agents.batch.base import LOG_NAME, SCRIPT_NAME, BatchJob, JobRef, Load, State, Status
from dirac_wms.agents.batch.command_line import Command, CommandLineSystem, chunks
from dirac_wms.agents.batch.competing_jobs import competing
from dirac_wms.agents.batch.errors import BatchError, CutOff, LoginNeeded, Rejected, Uncertain
from dirac_wms.agents.batch.runner import Result
from dirac_wms.agents.batch.sge.directives import within_directives
from dirac_wms.agents.batch.sge.queue import SgeQueue, document
from dirac_wms.agents.batch.spooling import chosen_queue
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput
from dirac_wms.wire.messages import Resources

# In a directive, a space would start another option, and quotes and # have meanings too.
_WORD = re.compile(r"\w[\w.@*,=|+/-]*", re.ASCII)
_Name = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_][A-Za-z0-9_.*-]*\Z")]
_Pattern = Annotated[str, msgspec.Meta(pattern=r"\A(\{processes\}|[A-Za-z0-9_.*-])*\Z")]

_IN_ERROR = "in the error state"
_WAITING = ("qw", "Rq")
# Each is a dry run of the scheduler, so a poll makes few.
_CHECKS_IN_A_POLL = 3
_RECHECK_SECONDS = 600
_GPU_PARTS = 10**4
# The values of `failed` after which a job has left the queue. Others requeue it, or leave it in Eqw.
_ENDINGS = {"0": "", "37": "it went over h_rt, h_cpu or h_vmem", "100": "it was killed"}
_FIND_ACCOUNTING = (
    'file=${SGE_ROOT:-/var/lib/gridengine}/${SGE_CELL:-default}/common/accounting; [ ! -r "$file" ] || '
    'echo "$file"'
)
# qdel kills outright, after USR2 if the job asks for notice. As TERM, that lets a pilot hand its jobs back.
# Exit codes 99 and 100 would requeue the job, even with reruns off.
_SUPERVISED = """\
trap '' USR1 USR2
(
{program}) &
trap 'trap "" TERM USR2; kill -s TERM 0; wait; exit 143' USR2
wait $!
code=$?
case $code in 99 | 100) exit 1 ;; esac
exit $code
"""


class Options(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    parallel_environment: _Name = "smp"
    node_environment: _Pattern = ""  # one that puts a fixed number of slots on each node
    memory_resource: _Name = "h_vmem"
    memory_per_slot: bool | None = None  # None asks qconf
    gpu_resource: _Name = "gpu"
    gpus_per_slot: bool | None = None


class System(CommandLineSystem[Options]):
    options_type = Options
    prefix = "#$"

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(settings)
        words = [
            ("queue", settings.queue),
            ("account", settings.account),
            ("shell", settings.shell.lstrip("/")),
        ]
        words += [(f"node_types.{name}", it.selector or name) for name, it in settings.node_types.items()]
        for name, word in words:
            if word and not _WORD.fullmatch(word):
                raise BadInput(f"CE {settings.name}: {name} must be one plain word, unlike {word[:100]!r}")
        if found := re.search(r"(?:^|\s)(-N|-t)\s", " ".join(settings.directives)):
            raise BadInput(
                f"CE {settings.name}: directives can't hold {found[1]}: the agent names each single job"
            )
        options = self.options
        self.settings = within_directives(
            settings, options.memory_resource, options.gpu_resource, options.memory_per_slot is not False
        )
        self._queue = SgeQueue(self.runner, chosen_queue(settings))
        self._own_waiting = 0
        # By name, when each waiting job is next to be checked, and why no queue can run it, if so.
        self._verdicts: dict[str, tuple[float, str]] = {}
        # A job has one parallel environment and one list of resources, so never two groups.
        self.max_node_groups = 1 if self.options.node_environment else 0

    def directives(self, job: BatchJob) -> list[str]:
        settings, options = self.settings, self.options
        if "$" in self.workdir(job):
            raise Rejected(f"Grid Engine would expand the $ in {self.workdir(job)}")
        environment, slots_per_node, selector = self._placement(job)
        memory_mb, gpus = job.memory_mb, float(job.gpus)
        if (
            memory_mb
            and job.cores > 1
            and self._is_per_slot(options.memory_per_slot, options.memory_resource)
        ):
            memory_mb = math.ceil(memory_mb / slots_per_node)
        if gpus and job.cores > 1 and self._is_per_slot(options.gpus_per_slot, options.gpu_resource):
            # Rounded down, or the slots' parts would add up to more than the host has.
            gpus = job.gpus * _GPU_PARTS // slots_per_node / _GPU_PARTS
        optional = [
            (settings.queue, f"-q {settings.queue}"),
            (settings.account, f"-A {settings.account}"),
            (environment, f"-pe {environment} {job.cores}"),
            (selector, f"-l {selector}"),
            (memory_mb, f"-l {options.memory_resource}={memory_mb}M"),
            (gpus, f"-l {options.gpu_resource}={gpus:.10g}"),
            (job.seconds, f"-l h_rt={job.seconds}"),
        ]
        return [
            *(f"-N {job.name}", f"-S {settings.shell}", "-cwd", f"-o {LOG_NAME}", "-j y"),
            *("-r n", "-m n", "-notify"),
            *(directive for wanted, directive in optional if wanted),
            *settings.directives,
        ]

    def _is_per_slot(self, given: bool | None, resource: str) -> bool:
        usually = resource == self.options.memory_resource
        return self._queue.is_per_slot(resource, usually) if given is None else given

    def _placement(self, job: BatchJob) -> tuple[str, int, str]:
        """The parallel environment if one is needed, the slots on each node, and the nodes' resources."""
        if len(job.node_groups) > self.max_node_groups:
            raise Rejected("Grid Engine provides one group of nodes, and only with options.node_environment")
        group = job.node_groups[0] if job.node_groups else None
        if not group or group["nodes"] == 1:
            environment = self.options.parallel_environment if job.cores > 1 else ""
            return environment, job.cores, self.selector(group) if group else ""
        environment = self.options.node_environment.replace("{processes}", str(group["processes"]))
        return environment, group["processes"], self.selector(group)

    def program(self, job: BatchJob) -> str:
        program = super().program(job) or ":\n"
        if re.search(r"^\s*#\$", program, re.MULTILINE):
            # qsub takes directives from anywhere in a script, a here-document too.
            program = "eval " + shlex.quote(program).replace("#$", "''#$") + "\n"
        return _SUPERVISED.format(program=program)

    def prologue(self, job: BatchJob) -> list[str]:
        # With -cwd it starts there, or is put in the error state with the reason.
        return []

    def submit_command(self, job: BatchJob) -> Command:
        # A cluster's default requests may set any of these otherwise.
        return Command(["qsub", "-b", "n", "-sync", "n", "-C", self.prefix, SCRIPT_NAME])

    def parse_submit(self, result: Result) -> str | None:
        # Unlike -terse's bare number, this can't be confused with a banner.
        if found := re.search(r'^Your job (\d+) \(".*"\) has been submitted', result.stdout, re.MULTILINE):
            return found[1]
        if "failed receiving gdi request" in result.stderr + result.stdout:
            raise Uncertain(result.complaint)
        return None

    def status(self, jobs: Sequence[JobRef]) -> list[Status]:
        return self._mark_unfit(jobs, self._end_failed(jobs, super().status(jobs)))

    def clean(self, jobs: Sequence[JobRef]) -> None:
        super().clean(jobs)
        for job in jobs:
            self._verdicts.pop(job.name, None)

    def _mark_unfit(self, jobs: Sequence[JobRef], statuses: list[Status]) -> list[Status]:
        """qsub accepts a job that no queue can run. Many start at once, so none is checked at first."""
        now = time.monotonic()
        pairs = zip(jobs, statuses, strict=True)
        waiting = {job.name: (job, it) for job, it in pairs if it.state is State.QUEUED and not it.reason}
        due = sorted(
            (at, name) for name in waiting if (at := self._verdicts.get(name, (math.inf,))[0]) <= now
        )
        for _, name in due[:_CHECKS_IN_A_POLL]:
            job, status = waiting[name]
            try:
                verdict = self._misfit(status.batch_id, job.unix_account)
            except (LoginNeeded, CutOff):
                raise
            except BatchError:  # a site may not install qalter, or a large one may take too long
                self._verdicts[name] = (now + _RECHECK_SECONDS, self._verdicts[name][1])
                break
            self._verdicts[name] = (now + _RECHECK_SECONDS, verdict)
        unfit = {name: words for name in waiting if (words := self._verdicts.setdefault(name, (now, ""))[1])}
        return [
            dataclasses.replace(it, reason=unfit[job.name], stuck=True) if job.name in unfit else it
            for job, it in zip(jobs, statuses, strict=True)
        ]

    def _misfit(self, batch_id: str, account: str) -> str:
        """Why no queue could run the job even on an empty cluster, or nothing."""
        result = self.runner.run(["qalter", "-w", "v", batch_id], account=account)
        said = result.stdout + result.stderr
        if "no suitable queues" not in said:
            return ""
        # The dry run has no load values, so it also fails a job that asks for one, such as mem_free.
        details = self.runner.run(["qstat", "-j", batch_id], account=account)
        asked = re.search(r"^hard.resource_list: *(.*)", details.stdout, re.MULTILINE)
        if details.code or (asked and self._queue.has_load_value(re.findall(r"([\w.-]+)=", asked[1]))):
            return ""
        reasons = dict.fromkeys(re.findall(r"^Job \d+ (.*)", said, re.MULTILINE))
        return "; ".join(["no suitable queues", *reasons])[:300]

    def _end_failed(self, jobs: Sequence[JobRef], statuses: list[Status]) -> list[Status]:
        """A job in the error state would wait for ever, so it is deleted and counts as ended."""
        stuck = {
            it.batch_id: dataclasses.replace(job, batch_id=it.batch_id)
            for job, it in zip(jobs, statuses, strict=True)
            if it.reason == _IN_ERROR
        }
        # Those that don't fit in one command wait for the next poll.
        if not (ids := next(chunks(list(stuck)), ())):
            return statuses
        details = self.runner.run(["qstat", "-j", ",".join(ids)]).stdout
        try:
            self.cancel([stuck[batch_id] for batch_id in ids])
        except (LoginNeeded, CutOff):
            raise
        except BatchError:  # they are listed as stuck, and the other jobs are still followed
            return statuses
        reasons = dict.fromkeys(ids, _IN_ERROR)
        for block in re.split(r"^job_number:", details, flags=re.MULTILINE)[1:]:
            if found := re.match(r"\s*(\d+).*?^error reason\s+\d+:\s*([^\n]*)", block, re.DOTALL | re.M):
                reasons[found[1]] = f"{_IN_ERROR}: {found[2]}"
        return [
            Status(State.ENDED, it.batch_id, it.name, reasons[it.batch_id]) if it.batch_id in reasons else it
            for it in statuses
        ]

    def status_commands(self, jobs: Sequence[JobRef]) -> list[Command]:
        # Only the XML has whole names.
        users = ",".join(self.owners(jobs)) if self._queue.name else "*"
        return [Command(["qstat", "-xml", "-s", "a", "-u", users])]

    def parse_status(self, result: Result) -> Iterable[Status]:
        return [_status(job) for job in document(result).iter("job_list")]

    def cancel_command(self, ids: Sequence[str]) -> Command:
        return Command(["qdel", *ids])

    def is_harmless(self, complaint: str) -> bool:
        return bool(re.search(r"does not exist|has deleted job|for deletion|already in deletion", complaint))

    def count_listed(self, result: Result) -> int | None:
        # A waiting job is listed with no queue, and -q would hide any of ours that is moved to another.
        return None if self._queue.name else self._count_waiting(document(result))

    def count_queued(self) -> int:
        return self._count_waiting(self._queue.qstat("-s", "p", "-u", "*"))

    def count_cpus(self) -> int:
        return self._queue.slots()[0]

    def load(self) -> Load:
        def idle_share() -> float:
            slots, used = self._queue.slots()
            return (slots - used) / (slots or 1)

        return competing(super().load(), self.settings, self._own_waiting, idle_share)

    def longest_seconds(self) -> int:
        return self._queue.longest_seconds()

    def largest_node(self) -> Resources | None:
        options = self.options
        return self._queue.largest_node(
            options.parallel_environment, options.memory_resource, options.gpu_resource
        )

    def _count_waiting(self, listing: Element) -> int:
        """An array counts once, however a site's defaults have qstat show it."""
        waiting = (job for job in listing.iter("job_list") if job.findtext("state") in _WAITING)
        owners = list({job.findtext("JB_job_number"): job.findtext("JB_owner") for job in waiting}.values())
        self._own_waiting = owners.count(self.runner.user())
        return len(owners)

    def find_event_log(self) -> str:
        return self.settings.event_log or self.runner.ask(["sh", "-c", _FIND_ACCOUNTING]).strip()

    def parse_event(self, record: str) -> Status | None:
        fields = record.split(":")
        # A record with a task's id is for one part of a parallel job, which goes on.
        if len(fields) < 43 or fields[41] != "NONE" or not fields[12].isdecimal():
            return None
        name, batch_id, failed, code = fields[4], fields[5], fields[11], int(fields[12])
        if failed not in _ENDINGS:
            return None
        # Above 128 it is a signal, or the script's answer to qdel's notice.
        exited = failed == "0" and code <= 128
        reason = _ENDINGS[failed] or f"exit status {code}"
        return Status(State.ENDED, batch_id, name, reason, code if exited else None)


def _status(job: Element) -> Status:
    batch_id, name, letters = (job.findtext(tag, "") for tag in ("JB_job_number", "JB_name", "state"))
    if re.fullmatch(r"Eh?R?qw?", letters):
        return Status(State.QUEUED, batch_id, name, _IN_ERROR, stuck=True)
    if re.fullmatch(r"h?R?qw?", letters):
        return Status(State.QUEUED, batch_id, name, "held" if "h" in letters else "", stuck="h" in letters)
    if re.fullmatch(r"[dhR]*[rtsST]+", letters):
        return Status(State.RUNNING, batch_id, name)
    return Status(State.UNKNOWN, batch_id, name, f"state {letters}")
