"""Keeps a job, and all the subjobs of a campaign, to one version of their input files."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import sqlalchemy as sa

from dirac_wms.db.database import CHUNK_ROWS, KEYS, Transaction
from dirac_wms.db.tables.data_tables import input_pins, retired_files
from dirac_wms.services.data.redone import notes
from dirac_wms.services.data.replicas import DataFile, files_named
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb

# Longer than any check of a job's input takes, since its pin is written afterwards.
_KEEP_SECONDS = 3600
_PINS = sa.select(*input_pins.c["job_id", "retired_id"]).where(input_pins.c.job_id.in_(KEYS))
_RETIRED = sa.select(retired_files).where(
    retired_files.c.name.in_(KEYS), retired_files.c.id > sa.bindparam("since")
)
_OLDEST = sa.select(retired_files).order_by(retired_files.c.id).limit(CHUNK_ROWS)


def present_version(tx: Transaction) -> int:
    return tx.scalar(sa.select(sa.func.max(retired_files.c.id))) or 0


def pin(tx: Transaction, root_ids: Iterable[int], version: int) -> None:
    """The first pin of a submission stands."""
    wanted = sorted(set(root_ids))
    pinned = {row.job_id for row in tx.rows_in(_PINS, wanted)}
    rows = [{"job_id": root_id} for root_id in wanted if root_id not in pinned]
    tx.insert(input_pins, rows, retired_id=version)


def first_pin(tx: Transaction, root_id: int) -> int:
    return next((row.retired_id for row in tx.rows_in(_PINS, [root_id])), 0)


def renew(tx: Transaction, rescheduled: Sequence[Job]) -> None:
    """Whoever reschedules a job asks for its input as it is now, perhaps because they have mended it."""
    pinned = {
        row.job_id
        for row in tx.rows_in(_PINS, list({n for job in rescheduled for n in (job.id, job.root_id)}))
    }
    if renewed := [job for job in rescheduled if job.root_id in pinned or job.id in pinned]:
        ids = [job.id for job in renewed]
        for job in renewed:
            job.learning = replace(job.learning, is_repinned=True)
        version = present_version(tx)
        tx.change_in(input_pins.delete().where(input_pins.c.job_id.in_(KEYS)), ids)
        tx.insert(input_pins, [{"job_id": job_id, "retired_id": version} for job_id in ids])


def changed(tx: Transaction, job: Job, files: Mapping[str, DataFile]) -> list[str]:
    """Those that had other content when the job's input was settled.

    What an earlier submission replaces doesn't count, since the job has waited for that. Nor does a file
    that a redo has accepted, since all that read the other version was sent back.
    """
    pins = dict(tx.rows_in(_PINS, list({job.id, job.root_id}))) if files else {}
    if not pins:
        return []
    rows = tx.rows_in(_RETIRED, list(files), since=pins.get(job.id, pins.get(job.root_id)))
    names = {r.name for r in rows if r.sha256 != files[r.name].sha256 and not 0 < r.root_id <= job.root_id}
    noted = notes.of_inputs(tx, job, list(names))
    return sorted(
        names - {row.name for row in noted if row.is_accepted and row.file_id == files[row.name].id}
    )


def newer(tx: Transaction, job: Job, names: Sequence[str]) -> list[str]:
    """Those of the files that may have come since the job chose its input, whatever its pin now is."""
    replaced = {row.name for row in tx.rows_in(_RETIRED, names, since=0)}
    files = files_named(tx, names).values()
    return [file.name for file in files if file.name in replaced or file.created_at > job.submitted_at]


def unchanged(tx: Transaction, job: Job, files: Mapping[str, DataFile]) -> dict[str, DataFile]:
    """What a pilot may be given. Without the others its attempt is lost, and the job fails saying why."""
    left_out = set(changed(tx, job, files))
    return {name: file for name, file in files.items() if name not in left_out}


def forget_retired(db: JobDb) -> bool:
    """A background duty."""

    def unneeded(tx: Transaction) -> list[int]:
        rows = [row for row in tx.rows(_OLDEST) if row.retired_at < tx.now - _KEEP_SECONDS]
        oldest_pin = tx.scalar(sa.select(sa.func.min(input_pins.c.retired_id))) if rows else None
        return [row.id for row in rows if oldest_pin is None or row.id <= oldest_pin]

    if ids := db.read(unneeded):
        db.write(lambda tx: tx.change_in(retired_files.delete().where(retired_files.c.id.in_(KEYS)), ids))
    return bool(ids)
