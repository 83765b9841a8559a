"""A job is queued on hold, its files are spooled, and the CE's router copies it to the site's batch system.

It stays in the CE's queue after its end, with its log, until `clean` removes it.
"""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from dirac_wms.agents.batch import delivery
from dirac_wms.agents.batch.base import LOG_BYTES, LOG_NAME, BatchJob, BatchSystem, JobRef, State, Status
from dirac_wms.agents.batch.htcondor import jobs as htcondor_jobs
from dirac_wms.agents.batch.htcondor.jobs import COMPLETED, HELD, IDLE, RUNNING, SPOOLING
from dirac_wms.agents.batch.htcondor_ce.client import NO_TOKEN, Client
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput
from dirac_wms.wire.messages import Resources

_PORT = 9619
_HOST = re.compile(r"(\w[\w.-]*|\[[0-9A-Fa-f:]+\])(?::(\d{1,5}))?", re.ASCII)
# A routed copy has the job's name too, and is in the same queue unless the site runs HTCondor.
_SUBMITTED = "RoutedFromJobId is undefined"
_OF_AGENTS = f"{_SUBMITTED} && {htcondor_jobs.NAMED_BY_AN_AGENT}"
_NEVER_SPOOLED = f"JobStatus == {HELD} && HoldReasonCode =?= {SPOOLING} && time() - QDate > 3600"
# These would send the token along with the job, or part the agent from the job or its log.
_RESERVED = re.compile(
    r"\s*(\+|my\.)?(getenv|get_env|use_?scitokens?|scitokens_?file|(job)?batch_?name|executable|output|error"
    r"|initial_?dir|iwd|leave_?(job)?_?in_?queue)\s*=|.*BEARER_TOKEN",
    re.IGNORECASE,
)
_TOKEN_ADVICE = "Put a SciToken or an IDTOKEN in `options.token_file`, with mode 0600, and keep it renewed."
# By the words of a call that failed.
_ADVICE = {
    "certificate": (
        "Set `options.ca_folder` to the CAs that signed the CE's certificate, and `options.host` to the "
        "name in it."
    ),
    "AUTHENTICATE|DENIED": (
        "The CE must map the token's issuer and subject to an account. A SciToken also needs the CE's "
        "HOST:PORT as its audience, and the scopes compute.create, compute.read, compute.modify and "
        "compute.cancel. The CE's SchedLog says which is wrong."
    ),
    "no schedd called": "Set `options.schedd` to one of those names.",
    "connect|no answer|collector": (
        f"Check `options.host`, and that this machine can reach that port, which is {_PORT} by default. If "
        "the CE is only slow, raise `command_timeout_seconds`."
    ),
}


class Options(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    host: str
    schedd: str = ""
    token_file: str = ""
    ca_folder: str = ""


class _Ad(htcondor_jobs.Ad, rename="pascal"):
    stage_in_finish: int | None = None
    routed_to_job_id: str | None = None


_FIELDS = msgspec.structs.fields(_Ad)


class System(BatchSystem[Options]):
    options_type = Options

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(settings)
        delivery.refuse_settings(settings, "account", "node_types", "work_folder")
        htcondor_jobs.check_settings(settings)
        for directive in filter(_RESERVED.match, settings.directives):
            raise BadInput(f"CE {settings.name}: the directive {directive[:100]!r} is the agent's to set")
        options = self.options
        if not (parts := _HOST.fullmatch(options.host)) or not 0 < int(parts[2] or _PORT) < 65536:
            raise BadInput(f"CE {settings.name}: options.host must be like ce.example.org or HOST:{_PORT}")
        self._host = f"{parts[1]}:{parts[2] or _PORT}"
        self._client = Client(settings, self._host, options.schedd, options.token_file, options.ca_folder)

    def preview(self, job: BatchJob) -> str:
        return htcondor_jobs.preview(self._files(job))

    def submit(self, job: BatchJob) -> str:
        texts = {name: text.encode() for name, text in self._files(job).items()}
        folder = _spooled_folder(job)
        self._client.runner.place(folder, {**{path.name: path for path in job.files}, **texts})
        return str(self._client.call("submit", htcondor_jobs.DESCRIPTION_NAME, cwd=folder))

    def status(self, jobs: Sequence[JobRef]) -> list[Status]:
        return [_status(job, ad) for job, ad in zip(jobs, self._find(jobs), strict=True)]

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        if ids := [ad.batch_id for ad in self._find(jobs) if ad]:
            self._client.call("remove", ids)

    def count_queued(self) -> int:
        """Only this account's. Others always keep pilots waiting at a CE, and against shares of their own."""
        return int(self._client.call("count_own", f"{_SUBMITTED} && JobStatus == {IDLE}"))

    def count_cpus(self) -> int:
        """A CE doesn't know its site's size, which is at least what runs through it now."""
        names = ["xcount", "RequestCpus"]
        running = self._client.call("query", f"{_SUBMITTED} && JobStatus == {RUNNING}", names)
        counts = (ad.get("xcount", ad.get("RequestCpus")) for ad in running)
        return sum(count if isinstance(count, int) and count > 0 else 1 for count in counts)

    def largest_node(self) -> Resources:
        return delivery.presumed_node()

    def check_access(self) -> str:
        return f"{self._host} admits the token as {self._client.call('identity')}"

    def advice(self, message: str) -> str:
        if message.startswith(NO_TOKEN):
            return _TOKEN_ADVICE
        # A pilot's log may have the same words, about another connection.
        if not message.removeprefix("the call to ").startswith(self._host):
            return ""
        said = message.replace(self._host, "")
        return next((advice for words, advice in _ADVICE.items() if re.search(words, said)), "")

    def fetch_log(self, job: JobRef) -> str:
        """A CE has it only after the job has exited by itself."""
        folder, runner = _spooled_folder(job), self._client.runner
        if re.fullmatch(r"\d+\.0", job.batch_id) and Path(folder).is_dir():
            this = f"ClusterId == {job.batch_id[:-2]} && JobBatchName == {json.dumps(job.name)}"
            self._client.call("retrieve", f"{this} && JobStatus == {COMPLETED}", cwd=folder)
        return (runner.read(f"{folder}/{LOG_NAME}", -LOG_BYTES, LOG_BYTES) or b"").decode(errors="replace")

    def clean(self, jobs: Sequence[JobRef]) -> None:
        # A job's spool goes when the job leaves the queue.
        self.cancel(jobs)

    def close(self) -> None:
        self._client.runner.close()

    def _files(self, job: BatchJob) -> dict[str, str]:
        queue = self.settings.queue
        # A CE's default routes put these in the place of HTCondor's own requests.
        more = {
            **htcondor_jobs.file_transfer(job),
            "+xcount": job.cores,
            "+maxMemory": htcondor_jobs.memory_mb(job),
            "+maxWallTime": math.ceil(job.seconds / 60),
            "+queue": queue and f'"{queue}"',
        }
        lines = htcondor_jobs.commands(job, self.settings, more, _NEVER_SPOOLED)
        return htcondor_jobs.job_files(lines, self.settings.shell, self.program(job))

    def _find(self, jobs: Sequence[JobRef]) -> list[_Ad | None]:
        """An id counts only with the job's name, since a CE that is installed again numbers from 1."""
        if not jobs:
            return []
        listing = self._client.call("query", _OF_AGENTS, _Ad.__struct_encode_fields__)
        found: dict[tuple[str | None, str], _Ad] = {}
        for ad in sorted(map(_ad, listing), key=lambda ad: ad.cluster_id):
            found[ad.job_batch_name, ad.batch_id] = ad
            # Anybody can read a name and give it to a job of theirs, but only after ours has it.
            found.setdefault((ad.job_batch_name, ""), ad)
        return [found.get((job.name, job.batch_id)) for job in jobs]


def _spooled_folder(job: BatchJob | JobRef) -> str:
    """What the CE sends back goes here too, apart from the agent's own records."""
    return str(job.folder / "spooled")


def _ad(values: dict[str, Any]) -> _Ad:
    """The listing has strangers' jobs too, whose attributes may be anything."""
    usable = (it for it in _FIELDS if isinstance(values.get(it.encode_name), it.type))
    return _Ad(**{it.name: values[it.encode_name] for it in usable if it.encode_name in values})


def _status(job: JobRef, ad: _Ad | None) -> Status:
    if ad is None:
        return Status(State.MISSING)
    status = ad.status()
    is_spooling = ad.job_status == HELD and ad.hold_reason_code == SPOOLING
    # `submit` gives an id only after the files are there, so nobody is going to send these.
    if is_spooling and not job.batch_id and not ad.stage_in_finish:
        return replace(
            status, state=State.ENDED, reason="its submission broke off before its files were sent"
        )
    if ad.job_status == IDLE and not ad.routed_to_job_id:
        return replace(status, reason="no route has taken it yet")
    return status
