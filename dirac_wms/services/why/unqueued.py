"""Why a job that is in no grid queue waits."""

from collections import defaultdict
from collections.abc import Sequence

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import RESTORED_REASON, Phase, Progress
from dirac_wms.core.learning import OUTLASTS_EVERY_PILOT
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import jobs, waits
from dirac_wms.db.types import ID
from dirac_wms.services.data import uploads
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.jobdb.second_attempts import shown_status
from dirac_wms.services.optimizer.queue_quota import CROWDED, MOST_FOR_CAMPAIGNS
from dirac_wms.services.optimizer.readiness import TOO_EARLY
from dirac_wms.services.optimizer.redone_inputs import REDO_SUBJECT
from dirac_wms.services.why.records import Cause, Wait, cause

NAMED = 20
RESUME = "dirac-wms db resume"
_SUBJECTS_READ = 5000
_JOB = "job:"
_WITHIN = sa.bindparam("first", type_=ID), sa.bindparam("last", type_=ID)
_SUBJECTS = (
    sa.select(waits.c.job_id, waits.c.subject)
    .where(waits.c.job_id.in_(sa.bindparam("ids", expanding=True)))
    .order_by(waits.c.job_id)
    .limit(_SUBJECTS_READ)
)
# `+ 0` keeps both on the indexes of what is due, which are short.
_DUE_JOB = (
    sa.select(jobs.c.id)
    .where(jobs.c.due_at >= 0, (jobs.c.id + 0).between(*_WITHIN))
    .where(
        ~(jobs.c.minor_status.startswith(TOO_EARLY) | (jobs.c.minor_status == CROWDED))
        | (jobs.c.due_at <= sa.bindparam("now"))
    )
    .limit(1)
)
_DUE_WAIT = (
    sa.select(waits.c.job_id).where(waits.c.due == sa.true(), (waits.c.job_id + 0).between(*_WITHIN)).limit(1)
)


def is_settled(tx: Transaction, job: Job, parent: Progress | None) -> bool:
    """Whether nothing will change these jobs before a pilot, a user or another job does."""
    if parent and (parent.phase is Phase.CHECK or parent.is_splitting or parent.mending):
        return False
    spans = [(job.id, job.id), *([(parent.first_id, parent.last_id)] if parent else [])]
    return not any(
        tx.row(due, first=first, last=last, now=tx.now)
        for due in (_DUE_WAIT, _DUE_JOB)
        for first, last in spans
    )


def unqueued_causes(tx: Transaction, seen: Sequence[Job]) -> list[Cause]:
    """One for each kind of cause among these jobs, and for holds one for each reason."""
    subjects = defaultdict(list)
    ready = [job.id for job in seen if job.state is State.READY]
    rows = tx.rows(_SUBJECTS, ids=ready) if ready else []
    for job_id, subject in rows:
        subjects[job_id].append(subject)
    groups: dict[tuple[Wait, str], Cause] = {}
    for job in seen:
        if len(rows) == _SUBJECTS_READ and job.id > rows[-1][0]:
            break
        made = _cause(job, sorted(subjects[job.id]))
        key = Wait(made["Kind"]), job.minor_status if job.state is State.HELD else ""
        if (first := groups.setdefault(key, made)) is not made:
            first["Jobs"] += 1
            if "WaitsForFiles" in made:
                first["WaitsForFiles"] = list(dict.fromkeys(first["WaitsForFiles"] + made["WaitsForFiles"]))[
                    :NAMED
                ]
    return list(groups.values())


def _cause(job: Job, subjects: list[str]) -> Cause:
    def made(kind: Wait, more: str = "") -> Cause:
        return cause(kind, shown_status(job) + more, 1, job.id)

    if job.state is State.HELD and job.minor_status.startswith(RESTORED_REASON):
        if RESUME in job.minor_status:
            return made(Wait.HOLD) | {"Help": "Ask an operator to let it go on.", "Command": RESUME}
        return made(Wait.HOLD) | {"Help": "Delegate again, and release it.", "Command": "dirac-wms delegate"}
    if job.state is State.HELD and job.minor_status.startswith(OUTLASTS_EVERY_PILOT):
        advice = "Split its work, or release it once a site has raised its `lifetime_seconds`."
        return made(Wait.HOLD) | {"Help": advice, "Command": f"dirac-wms release {job.id}"}
    if job.state is State.HELD:
        return made(Wait.HOLD) | {"Help": "Release it.", "Command": f"dirac-wms release {job.id}"}
    if job.state is State.RESCHEDULED:
        return made(Wait.RETRY, f". The next attempt is due at {iso_time(job.due_at or job.updated_at)}")
    if job.state is State.FAILED and "`reschedule` runs it again" in job.minor_status:
        return made(Wait.ENDED) | {"Help": "Reschedule it.", "Command": f"dirac-wms reschedule {job.id}"}
    if job.state is not State.READY:
        return made(Wait.ENDED if job.state in FINAL else Wait.LEASED)
    if job.minor_status.startswith(TOO_EARLY):
        return made(Wait.NOT_BEFORE) | {"Help": "It goes on by itself then."}
    if job.minor_status == CROWDED:
        advice = (
            f"It goes on as others start. One owner's jobs may wait in {MOST_FOR_CAMPAIGNS:,} grid queues."
        )
        return made(Wait.PREPARING) | {"Help": advice}
    if not subjects or subjects[0].startswith(REDO_SUBJECT):
        return made(Wait.PREPARING)
    if subjects[0].startswith(uploads.SUBJECT):
        return made(Wait.MISSING_DATA) | {
            "Help": "It goes on when the upload has finished, and fails if that stops."
        }
    if subjects[0].startswith(_JOB):
        ids = sorted(int(subject.removeprefix(_JOB)) for subject in subjects)[:NAMED]
        advice = "It goes on when they have succeeded. Ask about them in turn."
        return made(Wait.DEPENDENCY) | {
            "WaitsForJobs": ids,
            "Help": advice,
            "Command": f"dirac-wms why {ids[0]}",
        }
    advice = "It goes on by itself once a job, `data put` or `data register` brings the files."
    return made(Wait.MISSING_DATA) | {"WaitsForFiles": subjects[:NAMED], "Help": advice}
