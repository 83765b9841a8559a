"""What a local HTCondor and an HTCondor-CE have in common: a job's submit description, and its ad."""

import re
from collections.abc import Mapping

import msgspec

from dirac_wms.agents.batch.base import LOG_NAME, NEW_NAME, SCRIPT_NAME, BatchJob, State, Status
from dirac_wms.agents.batch.errors import Rejected
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput

DESCRIPTION_NAME = "batch.sub"
# For a job that names no amount. HTCondor's own default of 128 MB of memory holds no pilot, and its
# 1 GB of disk is the same for any number of cores.
MEMORY_MB_PER_CORE = 2000
DISK_MB_PER_CORE = 4000

IDLE, RUNNING, COMPLETED, HELD = 1, 2, 4, 5
_STATES = {
    IDLE: State.QUEUED,
    RUNNING: State.RUNNING,
    3: State.RUNNING,  # removed, and listed until its processes have gone
    COMPLETED: State.ENDED,
    6: State.RUNNING,  # transferring output
    7: State.RUNNING,  # suspended
}
SPOOLING = 16
# Holds that someone means to release: condor_hold, `hold = true` and spooling. Any other is a failure.
_PAUSES = (1, 15, SPOOLING)
HELD_WORDS = "held: "

# Conditions on a job's ad.
HELD_FOR_FAILURE = " && ".join([f"JobStatus == {HELD}", *(f"HoldReasonCode =!= {code}" for code in _PAUSES)])
NAMED_BY_AN_AGENT = f'regexp("^{NEW_NAME}$", JobBatchName)'
_EVICTED = f"JobStatus == {IDLE} && NumJobStarts > 0"

# A submit description has no quoting, and expands `$(...)` everywhere.
_WORD = re.compile(r"[\w.@+-]+", re.ASCII)
_DIRECTIVE = re.compile(r"(?!queue\b)\+?[a-z_][\w.]*\s*=.*(?<!\\)", re.ASCII | re.IGNORECASE)


class Ad(msgspec.Struct, rename="pascal"):
    cluster_id: int
    proc_id: int
    job_status: int = 0
    job_batch_name: str | None = None
    hold_reason: str | None = None
    hold_reason_code: int | None = None
    exit_code: int | None = None

    @property
    def batch_id(self) -> str:
        return f"{self.cluster_id}.{self.proc_id}"

    def status(self) -> Status:
        name = self.job_batch_name or ""
        if self.job_status == HELD:
            return held(self.batch_id, name, self.hold_reason_code, self.hold_reason or "")
        state = _STATES.get(self.job_status, State.UNKNOWN)
        reason = f"JobStatus {self.job_status}" if state is State.UNKNOWN else ""
        return Status(state, self.batch_id, name, reason, self.exit_code if state is State.ENDED else None)


def held(batch_id: str, name: str, code: int | None, reason: str) -> Status:
    if code not in _PAUSES:
        return Status(State.ENDED, batch_id, name, HELD_WORDS + reason)
    return Status(State.QUEUED, batch_id, name, HELD_WORDS + reason, stuck=code != SPOOLING)


def check_settings(settings: CeSettings) -> None:
    """Raises BadInput for one that could become another statement of the description."""
    for name, word in (("queue", settings.queue), ("account", settings.account)):
        if word and not _WORD.fullmatch(word):
            raise BadInput(f"CE {settings.name}: {name} takes only letters, digits and . _ @ + -")
    for directive in settings.directives:
        if not _DIRECTIVE.fullmatch(directive.strip()):
            raise BadInput(f"CE {settings.name}: the directive {directive[:100]!r} is not `key = value`")


def memory_mb(job: BatchJob) -> int:
    return job.memory_mb or job.cores * MEMORY_MB_PER_CORE


def file_transfer(job: BatchJob) -> dict[str, object]:
    """The commands that carry the job's files to a scratch folder, and only its log back."""
    for path in job.files:
        if not _WORD.fullmatch(path.name):
            raise Rejected(f"HTCondor can't transfer a file named {path.name[:100]!r}")
    return {
        "should_transfer_files": "YES",
        "when_to_transfer_output": "ON_EXIT",
        "transfer_input_files": ", ".join(path.name for path in job.files),
        "transfer_output_files": '""',
        "request_disk": f"{job.disk_mb or job.cores * DISK_MB_PER_CORE}M",
    }


def commands(job: BatchJob, settings: CeSettings, more: Mapping[str, object], remove_if: str) -> list[str]:
    """The lines of a description, but for `queue`. A value that is empty or 0 is left out."""
    if job.node_groups:
        raise Rejected("HTCondor can't provide groups of nodes")
    values = {
        "universe": "vanilla",
        "executable": SCRIPT_NAME,
        "batch_name": job.name,
        "output": LOG_NAME,
        "error": LOG_NAME,
        "getenv": "false",
        "notification": "never",
        "want_graceful_removal": "true",
        "request_cpus": job.cores,
        "request_memory": f"{memory_mb(job)}M",
        "request_disk": job.disk_mb and f"{job.disk_mb}M",
        "request_gpus": job.gpus,
        **more,
    }
    return [
        *(f"{key} = {value}" for key, value in values.items() if value),
        *settings.directives,
        # These add to the site's own. By default, HTCondor reruns evicted jobs and keeps held ones.
        "requirements = ($(requirements:true)) && NumJobStarts == 0",
        f"periodic_remove = ($(periodic_remove:false)) || ({remove_if}) || ({_EVICTED})",
    ]


def job_files(lines: list[str], shell: str, program: str) -> dict[str, str]:
    # HTCondor starts the script in the right folder: a scratch copy, or else the one it was submitted from.
    return {DESCRIPTION_NAME: "\n".join([*lines, "queue\n"]), SCRIPT_NAME: f"#!{shell}\n{program}"}


def preview(files: Mapping[str, str]) -> str:
    return "\n".join(f"# {name}\n{text}" for name, text in files.items())
