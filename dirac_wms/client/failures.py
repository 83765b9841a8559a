"""Why a campaign's subjobs failed, in words, and whose log shows it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dirac_wms.core.errors import BadInput
from dirac_wms.core.records import FailureCause, JobRecord
from dirac_wms.core.states import State
from dirac_wms.core.text import printable

if TYPE_CHECKING:
    from dirac_wms.client.client import Client


def with_error_line(reason: str, record: Mapping[str, Any]) -> str:
    """Such as `Exited with code 1: KeyError: 'pt'`, for a job's record or a cause."""
    return f"{reason.rstrip('.')}: {record['ErrorLine']}" if record.get("ErrorLine") else reason


def failure_line(cause: FailureCause) -> str:
    reason = printable(with_error_line(cause["Cause"], cause))
    if cause["Count"] > 1:
        return f"{cause['Count']:,} subjobs failed, such as {cause['JobID']}: {reason}"
    return f"Subjob {cause['JobID']} failed: {reason}"


def failure_lines(job: JobRecord) -> list[str]:
    """A parent's failed subjobs, grouped by cause, or another job's error line."""
    if job.get("ErrorLine"):
        return [f"The standard error of job {job['JobID']} says: {printable(job['ErrorLine'])}"]
    causes = job.get("FailureCauses", [])
    lines = [failure_line(cause) for cause in causes]
    others = job.get("Subjobs", {}).get("Failed", 0) - sum(cause["Count"] for cause in causes)
    if causes and others > 0:
        lines.append(f"{others:,} more failed; `jobs --parent {job['JobID']} --status Failed` lists them")
    return lines


def failed_example(client: Client, parent: JobRecord) -> JobRecord:
    """A subjob with the most common cause, among those whose program ran and so has a log."""
    if not parent["Subjobs"].get(State.FAILED):
        raise _no_log(parent, "none of its subjobs has failed")
    ids = [cause["JobID"] for cause in parent.get("FailureCauses", [])]
    examples = sorted(client.status(ids), key=lambda job: ids.index(job["JobID"])) if ids else []
    found = next(filter(_has_failed_running, examples), None) or next(
        filter(_has_failed_running, reversed(client.jobs(parent=parent["JobID"], status=State.FAILED))), None
    )
    if not found:
        raise _no_log(parent, f"its subjobs failed before they ran, as `status {parent['JobID']}` explains")
    return found


def _has_failed_running(job: JobRecord) -> bool:
    return job["Status"] == State.FAILED and job["ExitCode"] is not None


def _no_log(parent: JobRecord, reason: str) -> BadInput:
    return BadInput(
        f"job {parent['JobID']} is a parent, which has no logs of its own, and {reason}. "
        f"Name a subjob: `jobs --parent {parent['JobID']}` lists them"
    )
