"""HTCondor, through its commands and a job event log that the CE's jobs share."""

import hashlib
import json
import os
import re
import socket
import threading
from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec

from dirac_wms.agents.batch.base import LOG_NAME, SCRIPT_NAME, BatchJob, JobRef, State, Status
from dirac_wms.agents.batch.command_line import Command, CommandLineSystem
from dirac_wms.agents.batch.errors import BatchError, Rejected
from dirac_wms.agents.batch.runner import Result
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput

_DESCRIPTION_NAME = "batch.sub"
_STATES = {
    1: State.QUEUED,
    2: State.RUNNING,
    3: State.RUNNING,  # removed, and listed until its processes have gone
    4: State.ENDED,
    5: State.QUEUED,
    6: State.RUNNING,  # transferring output
    7: State.RUNNING,  # suspended
}
_HELD = 5
# Holds that someone means to release: condor_hold, `hold = true` and spooling. Any other is a failure.
_PAUSES = (1, 15, 16)
_FAILED = " && ".join([f"JobStatus == {_HELD}", *(f"HoldReasonCode =!= {code}" for code in _PAUSES)])
_EVICTED = "JobStatus == 1 && NumJobStarts > 0"
_HELD_WORDS = "held: "

# A submit description has no quoting, and expands `$(...)` everywhere.
_WORD = re.compile(r"[\w.@+-]+", re.ASCII)
_DIRECTIVE = re.compile(r"(?!queue\b)\+?[a-z_][\w.]*\s*=.*(?<!\\)", re.ASCII | re.IGNORECASE)
_EVENT = re.compile(r"^(\d{3}) \((\d+)\.(\d+)\.\d+\) .*\n?(.*)", re.MULTILINE)
# It is copied and emptied, since running jobs keep it open and would follow it to a new name.
_TEND_LOG = (
    'umask 077 && mkdir -p "${1%/*}/" && : >>"$1" && { chmod go= "$1" "$1.old" 2>/dev/null || :; } && '
    'if [ $(wc -c <"$1") -gt "$2" ]; then cp "$1" "$1.old" && : >"$1"; fi'
)


class Options(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    transfer_files: bool | None = None  # None is true for pilots and false in direct mode
    queue_attribute: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z][A-Za-z0-9_]*\Z")] = "BatchQueue"
    max_log_kb: Annotated[int, msgspec.Meta(ge=1)] = 16 * 1024


class _Ad(msgspec.Struct, rename="pascal"):
    cluster_id: int
    proc_id: int
    job_status: int = 0
    job_batch_name: str | None = None
    hold_reason: str | None = None
    hold_reason_code: int | None = None
    exit_code: int | None = None


class System(CommandLineSystem[Options]):
    options_type = Options
    event_terminator = b"\n...\n"
    # Several nodes need the parallel universe, and for that a pool with a dedicated scheduler.
    max_node_groups = 0

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(settings)
        self._log_lock = threading.Lock()
        direct = settings.mode == "direct"
        self._transfers = not direct if self.options.transfer_files is None else self.options.transfer_files
        if direct and self._transfers:
            raise BadInput(f"CE {settings.name}: direct mode needs a shared folder, not transfer_files")
        for name, word in (("queue", settings.queue), ("account", settings.account)):
            if word and not _WORD.fullmatch(word):
                raise BadInput(f"CE {settings.name}: {name} takes only letters, digits and . _ @ + -")
        for directive in settings.directives:
            if not _DIRECTIVE.fullmatch(directive.strip()):
                raise BadInput(f"CE {settings.name}: the directive {directive[:100]!r} is not `key = value`")

    def directives(self, job: BatchJob) -> list[str]:
        if job.node_groups:
            raise Rejected("an HTCondor CE can't provide groups of nodes")
        queue = self.settings.queue
        values = {
            "universe": "vanilla",
            "executable": SCRIPT_NAME,
            "batch_name": job.name,
            "output": LOG_NAME,
            "error": LOG_NAME,
            # Another account can't write to our log, so its jobs are only polled.
            "log": "" if job.unix_account else self.find_event_log(),
            "getenv": "false",
            "notification": "never",
            "want_graceful_removal": "true",
            **self._delivery(job),
            "request_cpus": job.cores,
            "request_memory": job.memory_mb and f"{job.memory_mb}M",
            "request_disk": job.disk_mb and f"{job.disk_mb}M",
            "request_gpus": job.gpus,
            # HTCondor 23.9 can overlook allowed_execute_duration.
            "allowed_job_duration": job.seconds,
            "accounting_group": self.settings.account,
            f"+{self.options.queue_attribute}": queue and f'"{queue}"',
        }
        return [
            *(f"{key} = {value}" for key, value in values.items() if value),
            *self.settings.directives,
            # These add to the site's own. By default, HTCondor reruns evicted jobs and keeps held ones.
            "requirements = ($(requirements:true)) && NumJobStarts == 0",
            f"periodic_remove = ($(periodic_remove:false)) || ({_FAILED}) || ({_EVICTED})",
        ]

    def _delivery(self, job: BatchJob) -> dict[str, str]:
        if not self._transfers:
            return {"should_transfer_files": "NO"}
        for path in job.files:
            if not _WORD.fullmatch(path.name):
                raise Rejected(f"HTCondor can't transfer a file named {path.name[:100]!r}")
        return {
            "should_transfer_files": "YES",
            "when_to_transfer_output": "ON_EXIT",
            "transfer_input_files": ", ".join(path.name for path in job.files),
            "transfer_output_files": '""',
        }

    def script(self, job: BatchJob) -> str:
        # HTCondor starts it in the right folder: a scratch copy, or else the one it was submitted from.
        return f"#!{self.settings.shell}\n{self.program(job)}"

    def job_files(self, job: BatchJob) -> dict[str, str]:
        description = "\n".join([*self.directives(job), "queue\n"])
        return {_DESCRIPTION_NAME: description, SCRIPT_NAME: self.script(job)}

    def preview(self, job: BatchJob) -> str:
        return "\n".join(f"# {name}\n{text}" for name, text in self.job_files(job).items())

    def submit(self, job: BatchJob) -> str:
        try:
            if "$" in self.workdir(job):
                raise Rejected(f"HTCondor would expand the $ in {self.workdir(job)}")
            # HTCondor neither makes a job log's folder nor ever rotates it.
            limit = str(self.options.max_log_kb * 1024)
            with self._log_lock:
                self.runner.ask(["sh", "-c", _TEND_LOG, "sh", self.find_event_log(), limit])
        except BatchError as error:
            raise Rejected(error.message) from None
        return super().submit(job)

    def submit_command(self, job: BatchJob) -> Command:
        return Command(["condor_submit", "-terse", _DESCRIPTION_NAME])

    def parse_submit(self, result: Result) -> str | None:
        found = re.search(r"^(\d+\.\d+) - \1$", result.stdout, re.MULTILINE)
        return found[1] if found else None

    def status(self, jobs: Sequence[JobRef]) -> list[Status]:
        statuses = super().status(jobs)
        # The schedd's own removal can be minutes away, and a site's policy may release them first.
        self.cancel(
            [
                JobRef(name=job.name, folder=job.folder, batch_id=it.batch_id, unix_account=job.unix_account)
                for job, it in zip(jobs, statuses, strict=True)
                if it.state is State.ENDED and it.reason.startswith(_HELD_WORDS)
            ]
        )
        return statuses

    def status_commands(self, jobs: Sequence[JobRef]) -> list[Command]:
        owned = " || ".join(f"Owner == {json.dumps(owner)}" for owner in self.owners(jobs))
        # With a log, polls are rare, and totals cost the schedd far less than everyone's idle jobs would.
        wanted = f"{owned} || JobStatus == 1" if self.settings.account_map else owned
        attributes = ",".join(_Ad.__struct_encode_fields__)
        return [Command(["condor_q", "-allusers", "-constraint", wanted, "-json", "-attributes", attributes])]

    def parse_status(self, result: Result) -> Iterable[Status]:
        if result.code:
            raise BatchError(result.complaint)
        # With no jobs it prints nothing, not even the brackets.
        start = re.search(r"^(\[\s*(\{|\]|\Z)|\{)", result.stdout, re.MULTILINE)
        if not start:
            return []
        try:
            listing = json.JSONDecoder().raw_decode(result.stdout, start.start())[0]
            return [_status(ad) for ad in msgspec.convert(listing, list[_Ad])]
        except (ValueError, msgspec.ValidationError) as error:
            raise BatchError(f"can't read condor_q's answer: {error}") from None

    def cancel_command(self, ids: Sequence[str]) -> Command:
        return Command(["condor_rm", *ids])

    def is_harmless(self, complaint: str) -> bool:
        return bool(re.search(r"Job [\d.]+ (not found|(already )?marked for removal)", complaint))

    def count_listed(self, result: Result) -> int | None:
        if not self.settings.account_map:
            return None
        return sum(each.state is State.QUEUED and not each.reason for each in self.parse_status(result))

    def events(self) -> list[Status] | None:
        # Other accounts' jobs aren't in the log, and would be asked about only every tenth cycle.
        return None if self.settings.account_map else super().events()

    def count_queued(self) -> int:
        totals = self.runner.ask(["condor_q", "-allusers", "-totals"])
        if found := re.search(r"^Total for query:.* (\d+) idle", totals, re.MULTILINE):
            return int(found[1])
        raise BatchError(f"condor_q gave no totals: {' '.join(totals.split())[-200:]}")

    def count_cpus(self) -> int:
        # A partitionable slot shows what is left of it, so the slots add up to the machine.
        listing = self.runner.ask(["condor_status", "-format", "cpus=%d\n", "Cpus"])
        return sum(int(count) for count in re.findall(r"^cpus=(\d+)$", listing, re.MULTILINE))

    def find_event_log(self) -> str:
        settings = self.settings
        # Login nodes share a home folder, while each of their schedds numbers its jobs from 1.
        schedd = [settings.ssh or socket.gethostname(), settings.name, sorted(settings.environment.items())]
        name = f"htcondor-{hashlib.sha256(json.dumps(schedd).encode()).hexdigest()[:12]}.log"
        default = os.path.join(settings.work_folder or "~/.dirac-wms", name)
        path = self.runner.absolute(settings.event_log or default)
        if "$" in path or not path.isprintable() or path != path.rstrip("\\ "):
            raise Rejected(f"HTCondor can't write its job log to {path[:200]!r}: set another event_log")
        return path

    def parse_event(self, record: str) -> Status | None:
        if not (found := _EVENT.search(record)):
            return None
        kind, batch_id, detail = int(found[1]), f"{int(found[2])}.{int(found[3])}", found[4].strip()
        match kind:
            case 1:
                return Status(State.RUNNING, batch_id)
            case 5:
                code = re.match(r"\(1\) Normal termination \(return value (\d+)\)", detail)
                reason = detail.partition(" ")[2]
                return Status(State.ENDED, batch_id, reason=reason, exit_code=int(code[1]) if code else None)
            case 9:
                return Status(State.ENDED, batch_id, reason=f"removed: {detail}")
            case 12 if code := re.search(r"^\tCode (\d+) Subcode", record, re.MULTILINE):
                return _held(batch_id, "", int(code[1]), detail)
        return None


def _status(ad: _Ad) -> Status:
    batch_id, name = f"{ad.cluster_id}.{ad.proc_id}", ad.job_batch_name or ""
    if ad.job_status == _HELD:
        return _held(batch_id, name, ad.hold_reason_code, ad.hold_reason or "")
    state = _STATES.get(ad.job_status, State.UNKNOWN)
    reason = f"JobStatus {ad.job_status}" if state is State.UNKNOWN else ""
    return Status(state, batch_id, name, reason, ad.exit_code if state is State.ENDED else None)


def _held(batch_id: str, name: str, code: int | None, reason: str) -> Status:
    return Status(State.QUEUED if code in _PAUSES else State.ENDED, batch_id, name, _HELD_WORDS + reason)
