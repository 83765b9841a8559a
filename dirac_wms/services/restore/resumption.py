"""Holds what a restored server would go on with, until an operator lets it.

The backup doesn't know which jobs were cancelled after it, and the installation it came from may live on.
"""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal, TypedDict

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import RESTORED_REASON, Intent, JobKind, Progress
from dirac_wms.core.errors import BadInput, NotFound
from dirac_wms.core.identity import Caller
from dirac_wms.core.settings import unknown_name
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.database import Transaction
from dirac_wms.db.installation import Fact, facts, set_facts
from dirac_wms.db.tables import copies, jobs
from dirac_wms.db.tables.live_tables import credentials
from dirac_wms.services.control.commands import Release
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, Source
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.restore.replica_check import replica_counts

_CHUNK = 500
_LACKS_CREDENTIAL = (
    f"{RESTORED_REASON}, which brings back no credential: its owner runs `dirac-wms delegate`, and then "
    "releases it"
)
_PAUSED_COPY = "Paused since a restore, until `dirac-wms db resume`"
_IS_PARENT = jobs.c.kind == JobKind.PARENT.value
_UNENDED = jobs.c.state.not_in([state.value for state in FINAL])
_IS_HELD = sa.and_(
    jobs.c.state == State.HELD.value, jobs.c.queue_id == 0, jobs.c.minor_status.startswith(RESTORED_REASON)
)
_HELD_COUNTS = (
    sa.select(jobs.c.owner, (jobs.c.minor_status == _LACKS_CREDENTIAL).label("lacks"), sa.func.count())
    .where(_IS_HELD, jobs.c.parent_id == 0)
    .group_by(jobs.c.owner, "lacks")
)
_DELEGATORS = sa.select(credentials.c.owner).distinct()


class RestoreStatus(TypedDict):
    """A campaign counts as one job."""

    Held: dict[str, int]  # by owner, the jobs that wait for an operator
    WithoutCredential: dict[str, int]  # and those that wait for their owner's `delegate`
    Deletions: Literal["on", "paused", "never"]  # of files
    Replicas: dict[str, int]  # by state


def pause(db: JobDb, backup_time: str) -> list[str]:
    """For a restored database, once no job is leased.

    It drops the credentials, which may have been revoked, and returns their owners.
    """
    reason = (
        f"{RESTORED_REASON}, as it may have been cancelled after {backup_time}: "
        "an operator lets it go on with `dirac-wms db resume`"
    )

    def note(tx: Transaction) -> list[str]:
        owners = sorted(row.owner for row in tx.rows(_DELEGATORS))
        everyone = sorted({*owners, *_earlier_delegators(tx)})
        set_facts(tx, {Fact.PAUSED: backup_time, Fact.DELEGATORS: json.dumps(everyone)})
        tx.execute(credentials.delete())
        tx.execute(copies.update().where(copies.c.due_at.is_not(None)), due_at=None, error=_PAUSED_COPY)
        return owners

    def hold_parent(parent: Progress) -> None:
        if parent.intent is Intent.RUN:
            parent.intent, parent.reason = Intent.HOLD, reason

    def hold_parents(ledger: Ledger, seen: list[Job]) -> None:
        for job in seen:
            ledger.edit_parent(job.id, hold_parent)

    def hold(ledger: Ledger, seen: list[Job]) -> None:
        parents = load_progress(ledger.tx, list({job.parent_id for job in seen}))
        for job in ledger.lock(job.id for job in seen).values():
            # What was asked of its whole campaign stands, as it would for any next attempt.
            parent = parents.get(job.parent_id)
            if parent and parent.intent is Intent.KILL:
                ledger.move(job, State.KILLED, parent.reason, Source.OPERATOR)
            else:
                why = parent.reason if parent and job.state is State.RESCHEDULED else reason
                ledger.move(job, State.HELD, why, Source.OPERATOR)

    delegators = db.write(note)
    for page in _pages(db, _IS_PARENT, _UNENDED):
        db.change(partial(hold_parents, seen=page))
    for page in _pages(db, ~_IS_PARENT, _UNENDED, jobs.c.state != State.HELD.value):
        db.change(partial(hold, seen=page))
    return delegators


def status(tx: Transaction) -> RestoreStatus:
    rows, found = tx.rows(_HELD_COUNTS), facts(tx)
    return {
        "Held": {owner: count for owner, lacks, count in rows if not lacks},
        "WithoutCredential": {owner: count for owner, lacks, count in rows if lacks},
        "Deletions": "never" if Fact.TRIAL in found else "paused" if Fact.PAUSED in found else "on",
        "Replicas": replica_counts(tx),
    }


class Resumption:
    def __init__(self, db: JobDb, descriptions: Descriptions) -> None:
        self._db = db
        self._descriptions = descriptions

    def status(self) -> RestoreStatus:
        return self._db.read(status)

    def resume(self, caller: Caller, owners: Sequence[str] = ()) -> RestoreStatus:
        """With `owners`, only their jobs go on. A call that is cut short can be repeated."""
        lacking = self._db.read(partial(_lack_credentials, named=owners))
        release, chosen = Release(caller), jobs.c.owner.in_(owners) if owners else sa.true()

        def edit(parent: Progress, must_wait: bool) -> None:
            if parent.intent is Intent.HOLD and parent.reason.startswith(RESTORED_REASON):
                if must_wait:
                    parent.reason = _LACKS_CREDENTIAL
                else:
                    release.edit_parent(parent)

        def let_go(ledger: Ledger, seen: list[Job], waiting: set[int]) -> None:
            for job in ledger.lock(job.id for job in seen if not job.is_parent).values():
                if job.state is State.HELD and job.minor_status.startswith(RESTORED_REASON):
                    if job.root_id not in waiting:
                        release.apply(ledger, job)
                    elif job.minor_status != _LACKS_CREDENTIAL:
                        ledger.note(job, _LACKS_CREDENTIAL, release.source)
            for job in seen:
                if job.is_parent:
                    ledger.edit_parent(job.id, partial(edit, must_wait=job.id in waiting))

        # Parents first, so that the Splitter makes no more held subjobs.
        for which in (_IS_PARENT, ~_IS_PARENT):
            for page in _pages(self._db, which, _IS_HELD, chosen):
                families = {job.root_id: job for job in page if job.owner in lacking}
                waiting = {root_id for root_id, job in families.items() if self._needs_credential(job)}
                self._db.change(partial(let_go, seen=page, waiting=waiting))
        if not owners:
            self._db.change(_resume_transfers)
        return self.status()

    def _needs_credential(self, job: Job) -> bool:
        """A campaign goes by its text, since its subjobs may not exist yet."""
        try:
            if job.is_parent or job.parent_id:
                return "delegatedcredential" in self._descriptions.get(job.root_id).description.text.lower()
            return self._descriptions.payload(job).credential
        except BadInput:
            return False


def _resume_transfers(ledger: Ledger) -> None:
    set_facts(ledger.tx, {Fact.PAUSED: ""})
    ledger.tx.execute(copies.update().where(copies.c.error == _PAUSED_COPY), due_at=ledger.tx.now, error="")
    ledger.notification.copies = True


def _earlier_delegators(tx: Transaction) -> list[str]:
    return list(json.loads(facts(tx).get(Fact.DELEGATORS, "[]")))


def _lack_credentials(tx: Transaction, named: Sequence[str]) -> set[str]:
    """The owners who haven't delegated again. It also refuses a mistyped name."""
    for owner in named:
        if not tx.row(sa.select(jobs.c.id).where(jobs.c.parent_id == 0, jobs.c.owner == owner).limit(1)):
            raise NotFound(unknown_name("owner of jobs", owner, status(tx)["Held"]))
    return set(_earlier_delegators(tx)) - {row.owner for row in tx.rows(_DELEGATORS)}


def _pages(db: JobDb, *conditions: sa.ColumnElement[bool]) -> Iterator[list[Job]]:
    query = sa.select(jobs).where(*conditions, jobs.c.id > sa.bindparam("last")).order_by(jobs.c.id)
    last = 0
    while rows := db.read(lambda tx: tx.rows(query.limit(_CHUNK), last=last)):  # noqa: B023
        yield [Job.from_row(row) for row in rows]
        last = rows[-1].id
