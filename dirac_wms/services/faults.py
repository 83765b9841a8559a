"""Acts on what pilots found missing or damaged while staging in."""

from collections.abc import Sequence

from dirac_wms.core.states import State
from dirac_wms.services import replicas
from dirac_wms.services.jobs import Job
from dirac_wms.services.ledger import Ledger, Source
from dirac_wms.services.merges import reset_merges_above
from dirac_wms.services.stage_in import FILE_SOURCE, JOB_SOURCE
from dirac_wms.wire.staging import Fault


def _number(fault: Fault, prefix: str) -> int:
    digits = fault["source"].removeprefix(prefix)
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 19 else 0


def doubt_replicas(ledger: Ledger, faults: Sequence[Fault]) -> None:
    for file_id, element in sorted({(_number(fault, FILE_SOURCE), fault["element"]) for fault in faults}):
        if file_id:
            replicas.suspect(ledger, file_id, element)


def redo_lost_outputs(ledger: Ledger, reader: Job, faults: Sequence[Fault]) -> None:
    """Reruns the siblings whose output `reader` couldn't get. Each spends its own budget, so this ends."""
    ids = {_number(fault, JOB_SOURCE) for fault in faults}
    first_sibling_id = reader.id - reader.position
    redone = []
    for job in ledger.lock(job_id for job_id in ids if first_sibling_id <= job_id != reader.id).values():
        if (
            job.parent_id == reader.parent_id != 0
            and job.state is State.OUTPUTREADY
            and job.losses < job.max_losses
        ):
            job.losses, job.exit_code = job.losses + 1, None
            ledger.move(
                job, State.RESCHEDULED, f"Job {reader.id} found its output missing or damaged", Source.PILOT
            )
            ledger.make_due(job, ledger.tx.now)
            redone.append(job)
    reset_merges_above(ledger, redone, Source.PILOT)
