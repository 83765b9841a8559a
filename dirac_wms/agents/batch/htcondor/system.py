"""HTCondor, through its commands and a job event log that the CE's jobs share."""

import contextlib
import hashlib
import json
import os
import re
import socket
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated

import msgspec
from cachetools import TTLCache

from dirac_wms.agents.batch.base import NEW_NAME, BatchJob, JobRef, State, Status
from dirac_wms.agents.batch.command_line import Command, CommandLineSystem
from dirac_wms.agents.batch.errors import BatchError, Rejected
from dirac_wms.agents.batch.htcondor import jobs as htcondor_jobs
from dirac_wms.agents.batch.htcondor import slots as htcondor_slots
from dirac_wms.agents.batch.htcondor.jobs import IDLE
from dirac_wms.agents.batch.runner import Result
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput
from dirac_wms.wire.messages import Resources

# Jobs of the scheduler, grid and local universes take no slot.
_WAITS_FOR_A_SLOT = (
    f"JobStatus == {IDLE} && !member(JobUniverse, {{7, 9, 12}}) && (DeferralTime > time()) =!= true"
)
_REJUDGE_SECONDS = 600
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


class _Ad(htcondor_jobs.Ad, rename="pascal"):
    auto_cluster_id: int | None = None  # shared by the jobs that match alike
    last_rej_match_reason: str | None = None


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
        htcondor_jobs.check_settings(settings)
        self._fitting_lock = threading.Lock()
        # The autoclusters that lately had a slot to wait for.
        self._fitting: TTLCache[int | None, bool] = TTLCache(1000, _REJUDGE_SECONDS)

    def directives(self, job: BatchJob) -> list[str]:
        queue = self.settings.queue
        more = {
            # Another account can't write to our log, so its jobs are only polled.
            "log": "" if job.unix_account else self.find_event_log(),
            **(htcondor_jobs.file_transfer(job) if self._transfers else {"should_transfer_files": "NO"}),
            # HTCondor 23.9 can overlook allowed_execute_duration.
            "allowed_job_duration": job.seconds,
            "accounting_group": self.settings.account,
            f"+{self.options.queue_attribute}": queue and f'"{queue}"',
        }
        return htcondor_jobs.commands(job, self.settings, more, htcondor_jobs.HELD_FOR_FAILURE)

    def job_files(self, job: BatchJob) -> dict[str, str]:
        return htcondor_jobs.job_files(self.directives(job), self.settings.shell, self.program(job))

    def preview(self, job: BatchJob) -> str:
        return htcondor_jobs.preview(self.job_files(job))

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
        return Command(["condor_submit", "-terse", htcondor_jobs.DESCRIPTION_NAME])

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
                if it.state is State.ENDED and it.reason.startswith(htcondor_jobs.HELD_WORDS)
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
        ads = _ads(result)
        misfits = self._misfits(ads)
        return [
            replace(ad.status(), reason=misfits[ad.auto_cluster_id], stuck=True)
            if ad.job_status == IDLE and ad.auto_cluster_id in misfits
            else ad.status()
            for ad in ads
        ]

    def _misfits(self, ads: Sequence[_Ad]) -> dict[int | None, str]:
        """By autocluster, why an agent's jobs match no slot.

        The negotiator tells only the first job of each, and in the same words as when the pool is full.
        """
        refused = {
            ad.auto_cluster_id: ad
            for ad in ads
            if _is_an_agents(ad) and ad.job_status == IDLE and "no match" in (ad.last_rej_match_reason or "")
        }
        found: dict[int | None, str] = {}
        with self._fitting_lock:
            for key, ad in refused.items():
                if key is None or key in self._fitting:
                    continue
                # A collector that is down must not keep the schedd's jobs from being followed.
                with contextlib.suppress(BatchError):
                    if cause := htcondor_slots.misfit(self.runner, ad.batch_id):
                        found[key] = f"{(ad.last_rej_match_reason or '').strip()}: {cause}"
                if key not in found:
                    self._fitting[key] = True
        return found

    def cancel_command(self, ids: Sequence[str]) -> Command:
        return Command(["condor_rm", *ids])

    def is_harmless(self, complaint: str) -> bool:
        return bool(re.search(r"Job [\d.]+ (not found|(already )?marked for removal)", complaint))

    def count_listed(self, result: Result) -> int | None:
        if not self.settings.account_map:
            return None
        idle = [ad for ad in _ads(result) if ad.job_status == IDLE]
        return len(idle) if all(map(_is_an_agents, idle)) else None

    def events(self) -> list[Status] | None:
        # Other accounts' jobs aren't in the log, and would be asked about only every tenth cycle.
        return None if self.settings.account_map else super().events()

    def count_queued(self) -> int:
        waiting, cores = self._count(_WAITS_FOR_A_SLOT), self.settings.slots or 1
        memory_mb = self.settings.memory_mb or cores * htcondor_jobs.MEMORY_MB_PER_CORE
        if not waiting or not htcondor_slots.has_free(self.runner, cores, memory_mb):
            return waiting
        # Others' jobs that leave a slot free wait for something else: a quota, a limit or another machine.
        mine = "true" if self.settings.account_map else f"Owner == {json.dumps(self.runner.user())}"
        return self._count(f"{_WAITS_FOR_A_SLOT} && {mine} && {htcondor_jobs.NAMED_BY_AN_AGENT}")

    def _count(self, constraint: str) -> int:
        totals = self.runner.ask(["condor_q", "-allusers", "-constraint", constraint, "-totals"])
        if found := re.search(r"^Total for query:.* (\d+) idle", totals, re.MULTILINE):
            return int(found[1])
        raise BatchError(f"condor_q gave no totals: {' '.join(totals.split())[-200:]}")

    def count_cpus(self) -> int:
        return htcondor_slots.count_cpus(self.runner)

    def largest_node(self) -> Resources | None:
        return htcondor_slots.largest(self.runner)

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
                return htcondor_jobs.held(batch_id, "", int(code[1]), detail)
        return None


def _ads(result: Result) -> list[_Ad]:
    if result.code:
        raise BatchError(result.complaint)
    try:
        return msgspec.convert(htcondor_slots.parse_ads(result.stdout, "condor_q"), list[_Ad])
    except msgspec.ValidationError as error:
        raise BatchError(f"can't read condor_q's answer: {error}") from None


def _is_an_agents(ad: _Ad) -> bool:
    return bool(re.fullmatch(NEW_NAME, ad.job_batch_name or ""))
