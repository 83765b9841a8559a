"""Another dirac-wms server, to which each batch job is an ordinary job."""

import contextlib
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from dirac_wms.agents.batch import delivery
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
from dirac_wms.agents.batch.call_timeout import CallTimeout
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.settings import CeSettings
from dirac_wms.client import Client
from dirac_wms.core import errors
from dirac_wms.core.records import JobRecord
from dirac_wms.jdl.names import PLACEMENT

T = TypeVar("T")

_STATES = {
    **dict.fromkeys(("Ready", "Waiting", "Queued", "Held", "Rescheduled"), State.QUEUED),
    **dict.fromkeys(("Running", "Suspended", "Done"), State.RUNNING),
    **dict.fromkeys(("Outputready", "Failed", "Killed"), State.ENDED),
}
# Those that can't make more jobs, run one again, or change what it runs.
_DIRECTIVES = (*PLACEMENT, "Priority", "CPUTime", "CPUTimeLimit", "Disk", "Environment", "JobType")
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
# Outside strings: no end of an attribute, no comment, no record and no other kind of quote.
_VALUE = re.compile(r"(?:=[?!]?=|[<>!]=|/(?![/*])|[\w .,(){}<>!&|*+?:-])+", re.ASCII)
_ID = re.compile(r"[0-9]{1,18}")
_REFUSALS = (errors.BadInput, errors.NotAuthenticated, errors.NotPermitted, errors.Conflict)


class Options(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    login_file: str
    job_group: Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]{1,100}\Z")] = "pilots"


class System(BatchSystem[Options]):
    options_type = Options

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(settings)
        delivery.refuse_settings(settings, "account", "node_types", "work_folder")
        for text in (settings.queue, *settings.directives):
            # The JDL reader takes typographic quotes for plain ones.
            if not text.isascii():
                raise errors.BadInput(f"CE {settings.name}: {text[:100]!r} must be ASCII")
        self._directives = dict(map(self._read_directive, settings.directives))
        self._timeout = CallTimeout(settings.command_timeout_seconds)

    def preview(self, job: BatchJob) -> str:
        attributes = {
            "JobName": _quote(job.name),
            "JobGroup": _quote(self.options.job_group),
            "Executable": _quote(SCRIPT_NAME),
            "InputSandbox": "{" + ", ".join(map(_quote, [*delivery.parcel_names(job), SCRIPT_NAME])) + "}",
            "StdOutput": _quote(LOG_NAME),
            "RetryCount": "0",
            "ShallowRetryCount": "0",
            "NumberOfProcessors": str(job.cores),
            "Memory": str(job.memory_mb or ""),
            "Disk": str(job.disk_mb or ""),
            "GPUs": str(job.gpus or ""),
            "WallTime": str(job.seconds or ""),
            "Site": self.settings.queue and f"{{{_quote(self.settings.queue)}}}",
            **self._directives,
        }
        return "".join(f"{name} = {value};\n" for name, value in attributes.items() if value)

    def submit(self, job: BatchJob) -> str:
        files = delivery.parcels(job, self.settings.shell, self.program(job))
        files["batch.jdl"] = self.preview(job).encode()
        try:
            # A server that is down would otherwise leave the outcome open.
            self._ask(Client.whoami)
        except Uncertain as error:
            raise Rejected(error.message) from None

        def send(client: Client) -> JobRecord:
            with tempfile.TemporaryDirectory(dir=job.folder) as folder:
                for name, content in files.items():
                    path = Path(folder, name)
                    path.touch(0o700 if name == SCRIPT_NAME else 0o600)
                    path.write_bytes(content)
                return client.submit(Path(folder, "batch.jdl"), request_id=job.name, dialect="dirac")

        return str(self._ask(send)["JobID"])

    def status(self, jobs: Sequence[JobRef]) -> list[Status]:
        if not jobs:
            return []
        found = [_status(record) for record in self._ask(lambda client: self._records(client, jobs))]
        by_id = {(each.batch_id, each.name): each for each in found}
        by_name = {each.name: each for each in reversed(found)}
        missing = Status(State.MISSING)
        return [
            by_id.get((j.batch_id, j.name), missing) if j.batch_id else by_name.get(j.name, missing)
            for j in jobs
        ]

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        # One id that the server has archived would have it refuse them all.
        alive = [
            each.batch_id for each in self.status(jobs) if each.state not in (State.ENDED, State.MISSING)
        ]
        if alive:
            self._ask(lambda client: client.kill(alive))

    def count_queued(self) -> int:
        """The server shows a user only that user's own queues."""
        return sum(int(queue["Waiting"]) for queue in self._ask(Client.queues))

    def count_cpus(self) -> int:
        sites = [s for s in self._ask(Client.sites) if self.settings.queue.lower() in ("", s["Site"].lower())]
        return sum(_cores(ce) for site in sites for ce in site["CEs"])

    def check_access(self) -> str:
        me = self._ask(Client.whoami)
        if me["role"] == "agent":
            raise Rejected(f"{self.options.login_file} has an agent's token; only a user's can submit jobs")
        return f"dirac-wms at {me['url']} admits {me['owner']} of the group {me['group']}"

    def fetch_log(self, job: JobRef) -> str:
        def read(client: Client) -> bytes:
            with contextlib.suppress(errors.NotFound, errors.Conflict):
                return client.log(int(batch_id))
            return b""

        batch_id = job.batch_id or self.status([job])[0].batch_id
        return self._ask(read)[-LOG_BYTES:].decode(errors="replace") if _ID.fullmatch(batch_id) else ""

    def clean(self, jobs: Sequence[JobRef]) -> None:
        """The other server archives its jobs, and drops their sandboxes, by itself."""

    def close(self) -> None:
        self._timeout.close()

    def _read_directive(self, directive: str) -> tuple[str, str]:
        name, _, value = (part.strip() for part in directive.rstrip("; ").partition("="))
        known = {each.lower(): each for each in _DIRECTIVES}
        if name.lower() not in known or not _VALUE.fullmatch(_STRING.sub(" x ", value)):
            raise errors.BadInput(
                f"CE {self.settings.name}: a directive is `Name = value` for one of "
                f"{', '.join(_DIRECTIVES)}, unlike {directive[:200]!r}"
            )
        return known[name.lower()], value

    def _records(self, client: Client, jobs: Sequence[JobRef]) -> list[JobRecord]:
        records: list[JobRecord] = []
        with contextlib.suppress(errors.NotFound):
            records += client.status(group=self.options.job_group)
        # These are archived, or older than a change of group. A range, unlike an id, may have gaps.
        absent = {int(j.batch_id) for j in jobs if _ID.fullmatch(j.batch_id)} - {r["JobID"] for r in records}
        if absent:
            with contextlib.suppress(errors.NotFound):
                records += [r for r in client.status(f"{min(absent)}-{max(absent)}") if r["JobID"] in absent]
        return records

    def _ask(self, question: Callable[[Client], T]) -> T:
        login = delivery.read_secret(self.options.login_file)
        server = f"the server in {self.options.login_file}"

        def ask() -> T:
            try:
                with Client.from_login(login, patience_seconds=0) as client:
                    return question(client)
            except errors.WmsError as error:
                kind: type[BatchError] = Rejected if isinstance(error, _REFUSALS) else Uncertain
                raise kind(f"{server}: {error.message}") from None
            except OSError as error:
                raise Rejected(f"can't prepare the job's files: {error}") from None

        return self._timeout.run(ask, server)


def _cores(ce: Mapping[str, Any]) -> int:
    # In direct mode, Cores is the most that a job may have.
    return int(ce.get("BusyCores", 0) if ce["Mode"] == "direct" else ce["Cores"] * ce["Pilots"])


def _quote(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _status(record: JobRecord) -> Status:
    state = _STATES.get(record["Status"], State.UNKNOWN)
    code = record["ExitCode"]
    by_itself = record["Status"] == "Outputready" or (record["Status"] == "Failed" and code and code > 0)
    reason = ": ".join(filter(None, (record["Status"], record["MinorStatus"])))
    return Status(state, str(record["JobID"]), record["JobName"], reason, code if by_itself else None)
