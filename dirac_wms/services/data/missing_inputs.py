"""Acts on what was found missing or damaged while staging in."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from dirac_wms.core.states import State
from dirac_wms.services.data import replicas
from dirac_wms.services.jobdb import samples
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import Ledger, Source
from dirac_wms.services.jobdb.merges import reset_merges_above
from dirac_wms.wire.staging import Fault

FILE_SOURCE, JOB_SOURCE = "file:", "job:"


def _number(fault: Fault, prefix: str) -> int:
    digits = fault["source"].removeprefix(prefix)
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 19 else 0


def blamed_jobs(faults: Sequence[Fault]) -> set[int]:
    return {_number(fault, JOB_SOURCE) for fault in faults} - {0}


def doubt_replicas(ledger: Ledger, faults: Sequence[Fault]) -> None:
    for file_id, element in sorted({(_number(fault, FILE_SOURCE), fault["element"]) for fault in faults}):
        if file_id:
            replicas.suspect(ledger, file_id, element)


def redo_lost_outputs(ledger: Ledger, reader: Job, job_ids: Iterable[int]) -> None:
    """Reruns the siblings whose output `reader` couldn't get. Each spends its own budget, so this ends."""
    reason, undone = f"Job {reader.id} found its output missing or damaged", []
    locked = ledger.lock(job_ids).values()
    earlier = samples.earlier_parts(ledger.tx, reader.parent_id) if locked and reader.is_merge else []
    for job in locked:
        if job.parent_id and job.parent_id in (reader.parent_id, *earlier) and job.state is State.OUTPUTREADY:
            job.losses, job.exit_code = job.losses + 1, None
            job.learning = replace(job.learning, has_run=True)
            ledger.move(job, State.RESCHEDULED, reason, Source.PILOT)
            if job.losses > job.max_losses:
                ledger.move(job, State.FAILED, reason, Source.PILOT)
            else:
                ledger.make_due(job, ledger.tx.now)
            undone.append(job)
    reset_merges_above(ledger, undone, Source.PILOT)
