"""Removes a job's old files as it succeeds again, and tells later stages what has changed."""

from collections.abc import Sequence

from dirac_wms.core.metadata import Metadata
from dirac_wms.services.data import replicas
from dirac_wms.services.data.input_patterns import input_versions
from dirac_wms.services.data.metadata.rows import metadata_of
from dirac_wms.services.data.redone import notes, outdated_jobs
from dirac_wms.services.data.replicas import DataFile
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import Ledger


def retire_own(ledger: Ledger, job: Job, old: Sequence[DataFile]) -> dict[str, Metadata]:
    """Returns the metadata of each. To the pin of a later campaign this is a replacement like any other."""
    had = metadata_of(ledger.tx, [file.id for file in old]) if old else {}
    replicas.retire_files(ledger, old, job.root_id, is_rerun=True)
    return {file.name: had[file.id] for file in old}


def note_results(ledger: Ledger, job: Job, before: dict[str, Metadata], files: Sequence[DataFile]) -> None:
    """For a job that a redo sent back, once its files and their metadata are in the catalogue."""
    tx = ledger.tx
    scope = outdated_jobs.scopes(tx, [job.id]).get(job.id) if before or job.learning.is_redone else None
    if scope is None:
        return
    now, is_counted_on = metadata_of(tx, [file.id for file in files]), outdated_jobs.may_add(tx, job.id)
    new = [f.name for f in files if (now[f.id] != before[f.name] if f.name in before else is_counted_on)]
    ids = dict.fromkeys(before, 0) | {file.name: file.id for file in files}
    ledger.exclude_others()
    version = input_versions.present_version(tx) + (not before)
    notes.write(ledger, scope, ids, is_accepted=True, maker_id=job.root_id, new=new, version=version)
    outdated_jobs.clear(tx, [job.id])
