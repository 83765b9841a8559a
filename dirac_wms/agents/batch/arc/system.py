"""An ARC CE, through its REST interface. A job is created, its id is noted, and only then are files sent."""

import contextlib
import math
import re
import time
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any
from urllib.parse import SplitResult, urlsplit

import msgspec

from dirac_wms.agents.batch import delivery, grid_security
from dirac_wms.agents.batch.arc.rest import Rest, listed
from dirac_wms.agents.batch.base import (
    LOG_BYTES,
    LOG_NAME,
    SCRIPT_NAME,
    BatchJob,
    BatchSystem,
    JobRef,
    State,
    Status,
)
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.batch.fixed_requests import bounded
from dirac_wms.agents.batch.gram import rsl
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput

_WAITING = ("ACCEPTING", "ACCEPTED", "PREPARING", "PREPARED", "SUBMITTING", "QUEUING", "HELD")
_STATES = {
    **dict.fromkeys(_WAITING, State.QUEUED),
    **dict.fromkeys(("RUNNING", "EXITINGLRMS", "EXECUTED", "FINISHING", "KILLING"), State.RUNNING),
    **dict.fromkeys(("FINISHED", "FAILED", "KILLED", "WIPED"), State.ENDED),
}
_RESERVED = ("executable", "arguments", "inputfiles", "outputfiles", "stdout", "stderr", "jobname", "dryrun")
_URL = re.compile(r"https://[\w.-]+(:\d{1,5})?(/[\w.-]+)*/?", re.ASCII)
_ID = re.compile(r"[A-Za-z0-9]+")
_EXIT_CODE = re.compile(r"LRMS error: \((\d+)\) Job (?:finished with|failed)")
_CANCELLED = "canceled by external request"
# Each failure's reason takes a request. The bound keeps a mass failure from stalling a poll.
_REASONS_IN_A_POLL = 10
# ARC removes a job's state file before it writes the next one. Meanwhile the job seems wiped.
_MOVE_SECONDS = 0.5


class Options(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    url: str
    proxy: str = ""
    token_file: str = ""
    ca_folder: str = ""


class System(BatchSystem[Options]):
    options_type = Options

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(settings)
        delivery.refuse_settings(settings, "account", "node_types", "work_folder")
        delivery.check_gpus(settings)
        options = self.options
        if options.proxy and options.token_file:
            raise BadInput(f"CE {settings.name}: give options.proxy or options.token_file, not both")
        proxy = "" if options.token_file else grid_security.proxy_path(options.proxy)
        ca_folder = grid_security.ca_path(options.ca_folder)
        self._rest = Rest(settings, self._url(), ca_folder, proxy, options.token_file)
        self._directives = rsl.read_directives(settings, _RESERVED)
        core_mb = rsl.number(self._directives, "memory")
        self.settings = bounded(
            settings,
            seconds=rsl.number(self._directives, "walltime") or 0,
            memory_mb=core_mb and core_mb * (settings.slots or 1),
        )
        self._failures: dict[str, str] = {}

    def preview(self, job: BatchJob) -> str:
        # This is xRSL as the server reads it: times are in seconds, and memory is for each core.
        files = [*delivery.parcel_names(job), SCRIPT_NAME]
        attributes = {
            "jobname": rsl.quote(job.name),
            "executable": rsl.quote(SCRIPT_NAME),
            "inputfiles": " ".join(f'({rsl.quote(name)} "")' for name in files),
            "stdout": rsl.quote(LOG_NAME),
            "stderr": rsl.quote(LOG_NAME),
            "outputfiles": f'({rsl.quote(LOG_NAME)} "")',
            "rerun": "0",
            "count": str(job.cores),
            "countpernode": str(job.cores),
            "memory": str(math.ceil(job.memory_mb / job.cores) or ""),
            "disk": str(job.disk_mb or ""),
            "walltime": str(job.seconds or ""),
            "queue": self.settings.queue and rsl.quote(self.settings.queue),
        }
        return rsl.describe(attributes, self._directives)

    def submit(self, job: BatchJob) -> str:
        parcels = delivery.parcels(job, self.settings.shell, self.program(job))
        script = parcels.pop(SCRIPT_NAME)
        batch_id = self._create(job)
        try:
            delivery.keep_receipt(job, batch_id)
            for name, content in parcels.items():
                self._upload(batch_id, name, content)
        except BatchError as error:
            with contextlib.suppress(BatchError):
                self._rest.act("kill", [batch_id])
                self._rest.act("clean", [batch_id])
            raise Rejected(error.message) from None
        try:
            self._upload(batch_id, SCRIPT_NAME, script)
        except BatchError as error:
            raise Uncertain(error.message) from None
        return batch_id

    def status(self, jobs: Sequence[JobRef]) -> list[Status]:
        if not jobs:
            return []
        ids = [delivery.known_id(job) for job in jobs]
        states = self._states([each for each in ids if _ID.fullmatch(each)])
        if wiped := [each for each, state in states.items() if state == "WIPED"]:
            time.sleep(_MOVE_SECONDS)
            states |= self._states(wiped)
        failed = [each for each, state in states.items() if state == "FAILED" and each not in self._failures]
        for each in failed[:_REASONS_IN_A_POLL]:
            with contextlib.suppress(BatchError):
                answer = self._rest.send("GET", f"jobs/{each}/diagnose/failed")
                if answer.code == HTTPStatus.OK and answer.data.strip():
                    self._failures[each] = " ".join(answer.data.decode(errors="replace").split())[:500]
        return [
            self._status(job, each, states[each]) if each in states else Status(State.MISSING)
            for job, each in zip(jobs, ids, strict=True)
        ]

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        self._rest.act("kill", _ids(jobs))

    def count_queued(self) -> int:
        queues = self._queues(self._services())
        return _total(queues, "WaitingJobs") + _total(queues, "PreLRMSWaitingJobs")

    def count_cpus(self) -> int:
        managers = listed(self._services(), "ComputingManager")
        return _total(managers, "TotalLogicalCPUs") or _total(managers, "TotalSlots")

    def check_access(self) -> str:
        jobs = listed(self._rest.ask("GET", "jobs"), "job")
        return f"{self._rest.name} admits {self._rest.identity()}, with {len(jobs)} jobs there"

    def fetch_log(self, job: JobRef) -> str:
        for batch_id in _ids([job]):
            path = f"jobs/{batch_id}/session/{LOG_NAME}"
            head = self._rest.send("HEAD", path)
            if head.code == HTTPStatus.OK and head.length:
                span = f"bytes={max(0, head.length - LOG_BYTES)}-{head.length - 1}"
                answer = self._rest.send("GET", path, headers={"Range": span})
                if answer.code != HTTPStatus.NOT_FOUND:
                    return answer.data[-LOG_BYTES:].decode(errors="replace")
        return ""

    def clean(self, jobs: Sequence[JobRef]) -> None:
        ids = _ids(jobs)
        self._rest.act("clean", ids)
        for each in ids:
            self._failures.pop(each, None)

    def close(self) -> None:
        self._rest.close()

    def _url(self) -> SplitResult:
        parts = _URL.fullmatch(self.options.url)
        if not parts or int((parts[1] or ":0")[1:]) > 65535:
            raise BadInput(f"CE {self.settings.name}: options.url must be like https://HOST:443/arex")
        url = urlsplit(self.options.url.rstrip("/"))
        return url if "/rest/" in url.path else url._replace(path=f"{url.path or '/arex'}/rest/1.0")

    def _create(self, job: BatchJob) -> str:
        try:
            reply = self._rest.ask("POST", "jobs?action=new", self.preview(job).encode(), "application/rsl")
        except Uncertain as error:
            # A job that never gets its script never runs.
            raise Rejected(error.message) from None
        batch_id = "".join(map(str, listed(reply, "job", "id")))
        if not _ID.fullmatch(batch_id):
            reason = " ".join(" ".join(map(str, listed(reply, "job", "reason"))).split())
            raise Rejected(f"{self._rest.name} refused the job: {reason[:500] or 'it gave no reason'}")
        return batch_id

    def _upload(self, batch_id: str, name: str, content: bytes) -> None:
        answer = self._rest.send("PUT", f"jobs/{batch_id}/session/{name}", content)
        if answer.code == HTTPStatus.NOT_FOUND:
            raise Rejected(self._rest.complaint(answer))

    def _states(self, ids: Sequence[str]) -> dict[str, str]:
        """A listing by state is up to date, but calls all that the local batch system holds RUNNING.

        A status request tells queued from running, but comes from a survey that is up to a minute old.
        """
        listing = listed(self._rest.ask("GET", f"jobs?state={','.join(_STATES)}"), "job")
        live = {str(job.get("id")): str(job.get("state")) for job in listing if isinstance(job, dict)}
        states = {each: live[each] for each in ids if each in live}
        vague = [each for each in ids if live.get(each, "RUNNING") == "RUNNING"]
        for each, answer in self._rest.act("status", vague).items():
            surveyed = str(answer.get("state"))
            if each not in live or surveyed in ("QUEUING", "HELD", "OTHER"):
                states[each] = surveyed
            elif surveyed in _WAITING:
                states[each] = "QUEUING"
        return states

    def _status(self, job: JobRef, batch_id: str, state: str) -> Status:
        reason = self._failures.get(batch_id, "") if state == "FAILED" else ""
        exit_code = 0 if state == "FINISHED" else None
        # Above 255 are ARC's codes for a job that the local batch system ended.
        if (said := _EXIT_CODE.search(reason)) and _CANCELLED not in reason and 0 < int(said[1]) < 256:
            exit_code = int(said[1])
        return Status(_STATES.get(state, State.UNKNOWN), batch_id, job.name, reason or state, exit_code)

    def _services(self) -> list[Any]:
        info = self._rest.ask("GET", "info")
        return listed(info, "Domains", "AdminDomain", "Services", "ComputingService")

    def _queues(self, services: list[Any]) -> list[Any]:
        # A queue also has a share for each VO, with another name, that counts the same jobs again.
        return [
            share
            for share in listed(services, "ComputingShare")
            if isinstance(share, dict)
            and share.get("Name") == (self.settings.queue or share.get("MappingQueue"))
        ]


def _ids(jobs: Sequence[JobRef]) -> list[str]:
    return [each for each in map(delivery.known_id, jobs) if _ID.fullmatch(each)]


def _total(nodes: list[Any], name: str) -> int:
    return sum(int(value) for value in listed(nodes, name) if str(value).isdecimal())
