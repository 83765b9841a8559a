"""The shapes in which jobs are shown to users."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Generic, TypeVar

import msgspec

from dirac_wms.core.records import CheckpointRecord, JobRecord
from dirac_wms.db.database import Transaction
from dirac_wms.services.jobdb.causes import main_causes, main_failures
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.open_files import file_counts
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.second_attempts import shown_status

T = TypeVar("T")


class Page(msgspec.Struct, Generic[T]):
    items: list[T]
    next: int  # the `after` of the following page, or 0


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def own_record(job: Job) -> JobRecord:
    """All but what a parent's subjobs add."""
    date, time_of_day = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(job.submitted_at)).split()
    record: JobRecord = {
        "JobID": job.id,
        "Owner": job.owner,
        "OwnerGroup": job.owner_group,
        "Site": job.site,
        "Type": job.job_type,
        "JobName": job.name,
        "JobGroup": job.job_group,
        "SubmissionDate": date,
        "SubmissionTime": time_of_day,
        "Status": job.state.value,
        "MinorStatus": job.minor_status,
        "ApplicationStatus": job.application_status,
        "ExitCode": job.exit_code,
        "Attempts": job.last_attempt,
    }
    if job.last_attempt != job.attempts:
        record["Attempt"], record["MinorStatus"] = job.attempts, shown_status(job)
    if job.parent_id:
        record["ParentID"], record["Index"] = job.parent_id, job.position
    if job.version > 1:
        record["Version"] = job.version
    if job.is_merge:
        record["IsMerge"] = True
    if job.learned and (error := job.learning.error):
        record["ErrorLine"], record["ErrorID"] = error.text, error.id
    if job.learned and (checkpoint := checkpoint_record(job)):
        record["Checkpoint"] = checkpoint
    return record


def checkpoint_record(job: Job) -> CheckpointRecord | None:
    if not (last := job.checkpoint):
        return None
    return {
        "Number": last.serial,
        "Attempt": last.attempt,
        "Time": iso_time(last.saved_at),
        "Seconds": round(last.seconds),
        "Bytes": last.size,
    }


def job_records(tx: Transaction, jobs: Sequence[Job]) -> list[JobRecord]:
    parents = load_progress(tx, [job.id for job in jobs if job.is_parent])
    records = []
    for job in jobs:
        record = own_record(job)
        if job.is_parent:
            record["Subjobs"] = parents[job.id].shown_counts()
            if parents[job.id].files_taken is not None:
                record["Open"], record["Files"] = not parents[job.id].closing, file_counts(parents[job.id])
            if job.version > 1:
                results = enumerate(parents[job.id].results_by_version, 1)
                record["Versions"] = {str(version): count for version, count in results if count}
            # The Forecaster improves on these two, by a look at the subjobs.
            record["SecondsLeft"] = parents[job.id].seconds_left(tx.now)
            record["Stragglers"] = None if parents[job.id].may_have_stragglers else {"Count": 0, "Worst": []}
            has_failures = "Failed" in record["Subjobs"]
            record["Failures"] = main_failures(tx, parents[job.id]) if has_failures else []
            record["FailureCauses"] = main_causes(tx, job.id) if has_failures else []
        records.append(record)
    return records
