"""What `why` says of an open-ended campaign, and of the jobs that wait for one."""

from collections.abc import Sequence

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Intent, Phase, Progress
from dirac_wms.core.text import plural
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import waits
from dirac_wms.db.tables.intake_tables import intakes
from dirac_wms.services.data.input_patterns.patterns import WILL_REPLACE
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import job_subject
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.why.records import Cause, Wait, cause
from dirac_wms.services.why.unqueued import NAMED

_JOB = job_subject(0).removesuffix("0")
_INTAKE = sa.select(intakes).where(intakes.c.job_id == sa.bindparam("parent"))
_AWAITED = (
    sa.select(waits.c.subject)
    .where(waits.c.job_id == sa.bindparam("parent"), waits.c.subject.startswith(_JOB))
    .limit(500)
)


def is_taking_files(parent: Progress) -> bool:
    return parent.phase is Phase.OPEN and parent.files_taken is not None and parent.intent is not Intent.KILL


def is_at_rest(tx: Transaction, parent: Progress) -> bool:
    """Whether the File Intake has nothing to do for it just now."""
    intake = tx.row(_INTAKE, parent=parent.job_id)
    is_due = intake and intake.due_at is not None and intake.due_at <= tx.now and parent.intent is Intent.RUN
    return bool(intake) and not (intake.is_busy or is_due)


def open_cause(tx: Transaction, job: Job, parent: Progress) -> Cause:
    made = cause(Wait.OPEN, job.minor_status, 1, job.id)
    intake = tx.row(_INTAKE, parent=job.id)
    if parent.intent is Intent.HOLD:
        made["Reason"] += ". It makes no subjob of the files that arrive"
        return made | {
            "Kind": Wait.HOLD.value,
            "Help": "Release it.",
            "Command": f"dirac-wms release {job.id}",
        }
    if parent.files_waiting and intake and intake.due_at and not parent.closing:
        waiting = plural(parent.files_waiting, "file")
        made["Reason"] += (
            f". It has {waiting} waiting. A group goes when it is full, or at {iso_time(intake.due_at)}"
        )
    if not parent.closing:
        return made | {
            "Help": "Close it once no more files will come.",
            "Command": f"dirac-wms close {job.id}",
        }
    if ids := sorted(int(row.subject.removeprefix(_JOB)) for row in tx.rows(_AWAITED, parent=job.id)):
        advice = "It closes when they have succeeded. Ask about them in turn."
        return made | {"WaitsForJobs": ids[:NAMED], "Help": advice, "Command": f"dirac-wms why {ids[0]}"}
    return made | {"Help": "It goes on by itself."}


def note_open_suppliers(tx: Transaction, causes: Sequence[Cause]) -> None:
    """A job that waits for a campaign which nobody has closed would wait for ever.

    One that waits for a file to be made again needs only that subjob.
    """
    for made in (each for each in causes if "WaitsForJobs" in each and WILL_REPLACE not in each["Reason"]):
        for job_id, parent in sorted(load_progress(tx, made["WaitsForJobs"]).items(), reverse=True):
            if parent.files_taken is not None and not parent.closing:
                made["Help"] = (
                    f"Job {job_id} is open-ended, so this waits until that is closed and has ended."
                )
                made["Command"] = f"dirac-wms close {job_id}"
