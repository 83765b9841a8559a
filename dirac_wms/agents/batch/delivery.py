"""What the systems that share no file system with the agent have in common."""

import os
import shlex
from pathlib import Path

from dirac_wms.agents.batch.base import SCRIPT_NAME, BatchJob, JobRef
from dirac_wms.agents.batch.errors import BatchError, Rejected
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput
from dirac_wms.wire.messages import Resources

_RECEIPT = "remote.id"
_SECRET_BYTES = 64 * 1024


def refuse_settings(settings: CeSettings, *names: str) -> None:
    """Raises BadInput for a setting that the system can't honour, which is better than ignoring it."""
    for name in ("ssh", "run_as", "event_log", *names):
        if getattr(settings, name):
            raise BadInput(f"CE {settings.name}: the type {settings.type} has no use for `{name}`")


def presumed_node() -> Resources:
    """For a system whose nodes can't be seen. Eight cores are the grid's usual slot for a multi-core job."""
    return {"cores": 8, "memory_mb": 0, "disk_mb": 0, "gpus": 0}


def check_gpus(settings: CeSettings) -> None:
    """For a system with no word for GPUs. Pilots would otherwise offer some that they were never given."""
    if settings.gpus and not (settings.queue or settings.directives):
        raise BadInput(
            f"CE {settings.name}: the type {settings.type} can't ask for `gpus`, so name the site's GPU"
            " `queue`, or ask in `directives`"
        )


def read_secret(path: str) -> str:
    """Raises Rejected if other accounts can read the file."""
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig", errors="replace") as file:
            if os.fstat(file.fileno()).st_mode & 0o077:
                raise Rejected(f"{path} holds a token, so its mode must be 0600")
            return file.read(_SECRET_BYTES).strip()
    except OSError as error:
        raise Rejected(f"can't read {path}: {error.strerror}") from None


def parcel_names(job: BatchJob) -> list[str]:
    """Files travel under names of our own, so that no description or URL ever holds theirs."""
    return [f"parcel.{number}" for number in range(len(job.files))]


def parcels(job: BatchJob, shell: str, program: str) -> dict[str, bytes]:
    """By name, the files and then their `script`."""
    contents = {}
    for name, path in zip(parcel_names(job), job.files, strict=True):
        try:
            contents[name] = path.read_bytes()
        except OSError as error:
            raise Rejected(f"can't read {path}: {error.strerror}") from None
    return {**contents, SCRIPT_NAME: script(job, shell, program).encode()}


def script(job: BatchJob, shell: str, program: str) -> str:
    """Gives the parcels their own names and modes, and runs `program`. A preview's files needn't exist."""
    lines = [f"#!{shell}", "exec 2>&1"]
    for name, path in zip(parcel_names(job), job.files, strict=True):
        mode = path.stat().st_mode & 0o700 if os.path.exists(path) else 0o600
        lines.append(f"chmod {mode:o} {name} && mv {name} {shlex.quote(f'./{path.name}')} || exit 1")
    return "\n".join([*lines, program])


def keep_receipt(job: BatchJob, batch_id: str) -> None:
    """Call it before the step that lets the job run. Then a job with no receipt never runs."""
    draft = job.folder / f"{_RECEIPT}.part"
    try:
        with draft.open("w") as file:
            file.write(f"{job.name} {batch_id}")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(job.folder / _RECEIPT)
        _sync(job.folder)
    except OSError as error:
        raise Rejected(f"can't note the job's id in {job.folder}: {error.strerror}") from None


def known_id(job: JobRef) -> str:
    """The batch id on the job's receipt. Nothing if the caller has another, which can't be this job's."""
    try:
        name, _, batch_id = (job.folder / _RECEIPT).read_text(errors="replace").partition(" ")
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise BatchError(f"can't read {job.folder / _RECEIPT}: {error.strerror}") from None
    return batch_id if name == job.name and job.batch_id in ("", batch_id) else ""


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
