"""Globus GRAM5. A job is requested, its contact is noted, and only then is it committed."""

import contextlib
import math
import re
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated

import msgspec
from msgspec import Meta

from dirac_wms.agents.batch import delivery, grid_security
from dirac_wms.agents.batch.base import LOG_BYTES, SCRIPT_NAME, BatchJob, BatchSystem, JobRef, State, Status
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.batch.fixed_requests import bounded
from dirac_wms.agents.batch.gram import client as protocol
from dirac_wms.agents.batch.gram import rsl
from dirac_wms.agents.batch.gram.client import GramClient, Reply
from dirac_wms.agents.batch.gram.files import FileServer
from dirac_wms.agents.batch.polling import PollOrder
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput

Port = Annotated[int, Meta(ge=0, le=65535)]

_STATES = {
    **dict.fromkeys((protocol.UNSUBMITTED, protocol.STAGE_IN, protocol.PENDING), State.QUEUED),
    # Job managers report a held job so too. A pilot that is at work has called, and is never replaced.
    protocol.SUSPENDED: State.QUEUED,
    **dict.fromkeys((protocol.ACTIVE, protocol.STAGE_OUT), State.RUNNING),
    **dict.fromkeys((protocol.DONE, protocol.FAILED), State.ENDED),
}
_RESERVED = (
    *("executable", "arguments", "directory", "scratch_dir", "file_stage_in"),
    *("stdout", "stderr", "two_phase", "restart", "dry_run", "job_type"),
)
# To these job managers `count` means that many copies of the job, each with one core.
_COPYING = ("sge", "condor")
# Nor do these grant `count` cores on one node.
_SCATTERING = ("pbs", "lsf")
_CORE_ATTRIBUTES = {"count", "xcount", "hostcount", "hostxcount"}
_GATEKEEPER = re.compile(
    r"(?P<host>[\w.-]+(?::\d+)?)(?::?/(?P<service>[\w.-]+))?(?P<subject>::?/\w+=[ -~]+)?", re.ASCII
)
_JOB_CONTACT = re.compile(r"https://[\w.:\[\]-]+/\d+/\d+/?", re.ASCII)
# How long a job manager waits for a commit, and keeps an ended job in memory for want of `clean`.
_COMMIT_SECONDS = 600
_PAUSE_SECONDS = 0.3
_TAIL = f'cat "$1"/gram_scratch_*/"$2" 2>/dev/null | tail -c {LOG_BYTES}'


class Options(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    contact: str  # host[:port][/service][:subject]
    proxy: str = ""
    ca_folder: str = ""
    stage_host: Annotated[str, Meta(pattern=r"^[A-Za-z0-9.-]*\Z")] = ""
    stage_ports: tuple[Port, Port] = (0, 0)
    fork_service: Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]+\Z")] = "jobmanager-fork"


class System(BatchSystem[Options]):
    options_type = Options

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(settings)
        delivery.refuse_settings(settings, "node_types")
        delivery.check_gpus(settings)
        options = self.options
        if not (parts := _GATEKEEPER.fullmatch(options.contact)):
            raise BadInput(f"CE {settings.name}: options.contact must be like HOST:2119/jobmanager-pbs")
        if options.stage_ports[0] > options.stage_ports[1]:
            raise BadInput(f"CE {settings.name}: options.stage_ports is the first port, then the last")
        if not re.fullmatch(r"[\w./-]*", folder := settings.work_folder.removeprefix("~/"), re.ASCII):
            # Job managers pass it to a shell unquoted.
            raise BadInput(f"CE {settings.name}: work_folder may hold only letters, digits and _./-")
        self._work_folder = rsl.quote(folder) if folder[:1] == "/" else f"$(HOME) # {rsl.quote('/' + folder)}"
        subject = f":{parts['subject'].lstrip(':')}" if parts["subject"] else ""
        self._fork_contact = f"{parts['host']}/{options.fork_service}{subject}"
        self._directives = rsl.read_directives(settings, _RESERVED)
        minutes = (rsl.number(self._directives, name) for name in ("max_wall_time", "max_time"))
        self.settings = bounded(
            settings,
            seconds=60 * min(filter(None, minutes), default=0),
            memory_mb=rsl.number(self._directives, "max_memory"),
        )
        words = re.findall(r"[a-z]+", parts["service"] or "")
        self._manager = next((word for word in words if word in (*_COPYING, *_SCATTERING)), "")
        if (
            self._manager
            and (settings.slots or 1) > 1
            and not _CORE_ATTRIBUTES & dict(self._directives).keys()
        ):
            raise BadInput(
                f"CE {settings.name}: {parts['service']} doesn't grant `slots` cores on one node, so ask in "
                f"`directives`: (xcount = {settings.slots}), or (host_count = 1) for a queue of whole nodes"
            )
        self._proxy = grid_security.proxy_path(options.proxy)
        self._ca_folder = grid_security.ca_path(options.ca_folder)
        self._client = GramClient(settings, options.contact, self._proxy, self._ca_folder)
        self._poll_order = PollOrder()

    def preview(self, job: BatchJob) -> str:
        """The port and the path that the files are fetched from are chosen only at submission."""
        return self._describe(job, f"https://{self._stage_host()}:PORT/SECRET")

    def submit(self, job: BatchJob) -> str:
        with self._serve(delivery.parcels(job, self.settings.shell, self.program(job))) as server:
            contact = self._client.request(self._describe(job, server.url(self._stage_host())))
            delivery.keep_receipt(job, contact)
            try:
                reply = self._commit(contact)
            except BatchError as error:
                raise Uncertain(error.message) from None
        if reply.state == protocol.FAILED:
            with contextlib.suppress(BatchError):
                self.clean([job.ref(contact)])
            raise Rejected(self._client.complaint(reply))
        self._note(contact, reply)
        return contact

    def status(self, jobs: Sequence[JobRef]) -> list[Status]:
        contacts = [delivery.known_id(job) for job in jobs]
        asked = self._poll_order.due(filter(_JOB_CONTACT.fullmatch, contacts))
        if jobs and not asked:
            # MISSING is for a system that answers.
            self._client.ping()
        replies = dict(zip(asked, self._client.send("status", asked), strict=True))
        failed = [reply for reply in replies.values() if reply.code not in (0, *protocol.FORGOTTEN)]
        if failed and len(failed) == len(replies):
            raise BatchError(self._client.complaint(failed[0]))
        fresh = {contact: self._note(contact, reply) for contact, reply in replies.items()}
        return [
            replace(fresh.get(contact) or self._poll_order.recall(contact), batch_id=contact, name=job.name)
            if _JOB_CONTACT.fullmatch(contact)
            else Status(State.MISSING)
            for job, contact in zip(jobs, contacts, strict=True)
        ]

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        contacts = _contacts(jobs)
        replies = zip(contacts, self._client.send("cancel", contacts), strict=True)
        refused = {contact: r for contact, r in replies if r.code not in (0, *protocol.FORGOTTEN)}
        # A job that has ended refuses in the same words as one that can't be cancelled just now.
        for refusal, now in zip(refused.values(), self._client.send("status", list(refused)), strict=True):
            gone = now.code in protocol.FORGOTTEN or _state(now) is State.ENDED
            if not gone and now.state != protocol.STAGE_OUT:
                raise BatchError(self._client.complaint(refusal))
        self._poll_order.forget(contacts)

    def count_queued(self) -> int:
        """GRAM shows no queue, so these are our own jobs, as last seen."""
        return self._poll_order.count_queued()

    def count_cpus(self) -> int:
        return 0

    def check_access(self) -> str:
        owner = grid_security.check_proxy(self._proxy)
        self._client.ping()
        return f"GRAM at {self.options.contact} admits {owner}"

    def fetch_log(self, job: JobRef) -> str:
        """GRAM can't fetch a file, so a fork job on the gatekeeper sends it."""
        if not delivery.known_id(job):
            return ""
        with self._serve({}) as server:
            words = ["-c", rsl.quote(_TAIL), "sh", self._work_folder, rsl.quote(f"{job.name}.log")]
            attributes = {
                "executable": rsl.quote("/bin/sh"),
                "arguments": " ".join(words),
                "stdout": rsl.quote(f"{server.url(self._stage_host())}/log"),
            }
            self._client.start(rsl.describe(attributes, []), self._fork_contact)
            if not server.uploaded.wait(self.settings.command_timeout_seconds):
                raise BatchError(f"GRAM at {self._fork_contact} didn't send the log")
        return server.upload.decode(errors="replace")

    def clean(self, jobs: Sequence[JobRef]) -> None:
        contacts = _contacts(jobs)
        replies = self._client.send("release", contacts)
        self._client.forget(contacts)
        self._poll_order.forget(contacts)
        for reply in replies:
            if reply.is_unmanaged:
                raise BatchError(self._client.complaint(reply))

    def close(self) -> None:
        self._client.close()

    def _describe(self, job: BatchJob, url: str) -> str:
        settings, log = self.settings, rsl.quote(f"{job.name}.log")
        files = [f"({rsl.quote(f'{url}/{name}')} {rsl.quote(name)})" for name in delivery.parcel_names(job)]
        attributes = {
            "executable": rsl.quote(f"{url}/{SCRIPT_NAME}"),
            "file_stage_in": " ".join(files),
            "scratch_dir": self._work_folder,
            "directory": "$(SCRATCH_DIRECTORY)",
            "stdout": log,
            "stderr": log,
            "two_phase": str(_COMMIT_SECONDS),
            "job_type": "single",
            "count": str(1 if self._manager in _COPYING else job.cores),
            "host_count": "1" if job.cores > 1 else "",
            "max_memory": str(job.memory_mb or ""),
            # The only one that Condor's job manager reads.
            "min_memory": str(job.memory_mb or "") if self._manager == "condor" else "",
            "max_wall_time": str(math.ceil(job.seconds / 60) or ""),
            "queue": settings.queue and rsl.quote(settings.queue),
            "project": settings.account and rsl.quote(settings.account),
        }
        return rsl.describe(attributes, self._directives)

    def _stage_host(self) -> str:
        return self.options.stage_host or socket.getfqdn()

    def _serve(self, files: Mapping[str, bytes]) -> FileServer:
        context = grid_security.tls_context(self._ca_folder, self._proxy, serving=True)
        first, last = self.options.stage_ports
        seconds = self.settings.command_timeout_seconds
        return FileServer.on_any(self._stage_host(), range(first, last + 1), context, files, seconds)

    def _commit(self, contact: str) -> Reply:
        """The job's first state after its files were fetched."""
        deadline = time.monotonic() + self.settings.command_timeout_seconds
        (reply,) = self._client.send("commit", [contact])
        while not reply.code and reply.state in (protocol.UNSUBMITTED, protocol.STAGE_IN):
            if time.monotonic() > deadline:
                raise BatchError(
                    f"GRAM at {self.options.contact} didn't fetch the job's files from "
                    f"{self._stage_host()}; see options.stage_host and options.stage_ports"
                )
            time.sleep(_PAUSE_SECONDS)
            (reply,) = self._client.send("status", [contact])
        if reply.code:
            raise BatchError(self._client.complaint(reply))
        return reply

    def _note(self, contact: str, reply: Reply) -> Status:
        state = State.MISSING if reply.code in protocol.FORGOTTEN else _state(reply)
        reason = reply.words if reply.code or reply.failure else ""
        held = state is State.QUEUED and reply.state == protocol.SUSPENDED
        return self._poll_order.note(
            Status(state, contact, reason="SUSPENDED: held or suspended" if held else reason, stuck=held)
        )


def _state(reply: Reply) -> State:
    return State.UNKNOWN if reply.code or reply.is_unmanaged else _STATES.get(reply.state, State.UNKNOWN)


def _contacts(jobs: Sequence[JobRef]) -> list[str]:
    return [contact for contact in map(delivery.known_id, jobs) if _JOB_CONTACT.fullmatch(contact)]
