"""Sends a job's `Notify` address one message when the job ends.

A notice is claimed for a while, sent, and marked once the Jabber server has confirmed it. So it goes twice
only if that confirmation, or the server that awaits it, is lost.
"""

import logging
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core.errors import NotFound, Unavailable
from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.states import FINAL
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import jobs
from dirac_wms.db.tables.notice_tables import notices
from dirac_wms.jabber.settings import ServerAccount
from dirac_wms.services.common.duties import Duty
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jabber.chat import describe
from dirac_wms.services.jobdb.ledger import JobDb, Ledger
from dirac_wms.services.monitoring.events import Events
from dirac_wms.services.monitoring.service import JobMonitoring

log = logging.getLogger(__name__)

CLAIM_SECONDS = 60
_HOUR, _STALE_SECONDS = 3600, 24 * 3600
_BATCH = 50


class Stage(StrEnum):
    AWAITED = "awaited"  # its job hasn't ended
    DUE = "due"
    CLAIMED = "claimed"
    SENT = "sent"


class Notice(NamedTuple):
    job_id: int
    address: str
    text: str


def _at(*stages: Stage) -> sa.ColumnElement[bool]:
    return notices.c.stage.in_([stage.value for stage in stages])


_THESE = notices.c.job_id.in_(KEYS)
_IS_TIME = notices.c.due_at <= sa.bindparam("now")
_AWAITED = sa.select(notices.c.job_id).where(_at(Stage.AWAITED))
# A job that the Job DB no longer has is archived, and so has ended.
_IS_OVER = ~sa.exists().where(jobs.c.id == notices.c.job_id, jobs.c.state.not_in([s.value for s in FINAL]))
_DUE = sa.select(notices).where(_at(Stage.DUE, Stage.CLAIMED, Stage.SENT), _IS_TIME).limit(_BATCH)
_RECENT = sa.select(sa.func.count()).where(
    notices.c.owner == sa.bindparam("whose"), _at(Stage.CLAIMED, Stage.SENT), ~_IS_TIME
)
_UPDATE = notices.update().where(_THESE)


def refusal(account: ServerAccount | None, owner: str, address: str) -> str:
    """Why this owner's `Notify` has no effect, if it hasn't."""
    if not account:
        return "Notify has no effect: this server doesn't use Jabber"
    if not account.may_notify(owner, address):
        return f"Notify has no effect: an operator must first list {address} as yours, in `jabber.users`"
    return ""


def enlist(tx: Transaction, job_id: int, owner: str, address: str) -> None:
    """In the transaction that adds the job."""
    tx.insert_row(notices, job_id=job_id, owner=owner, address=address, stage=Stage.AWAITED.value)


class Notices:
    def __init__(
        self, db: JobDb, events: Events, monitoring: JobMonitoring, settings: ServerSettings
    ) -> None:
        self._db = db
        self._events = events
        self._monitoring = monitoring
        self._account = settings.jabber
        self._after: int | None = None  # how far it has followed the history
        # Set while there is a connection. It returns once they are confirmed, or raises Unavailable.
        self.send: Callable[[Sequence[Notice]], None] | None = None
        self.duties = (
            [Duty("notices", self.run_once, min(settings.poll_seconds, 1), everywhere=True)]
            if self._account
            else []
        )

    def run_once(self) -> bool:
        more, send = self._note_endings(), self.send
        if not send or not self._db.read(lambda tx: tx.row(_DUE, now=tx.now)):
            return more
        claimed = self._db.change(self._claim)
        ready = [notice for row in claimed if (notice := self._compose(row))]
        if ready:
            try:
                send(ready)
            except Unavailable:
                return more  # they are tried again when the claim runs out
            self._move([notice.job_id for notice in ready], Stage.SENT, _HOUR)
        return True

    def _note_endings(self) -> bool:
        """Follows the history, so that ending a job costs nothing more, nor does a long list of notices."""
        after, self._after = self._after, None
        if not self._db.read(lambda tx: tx.row(_AWAITED.limit(1))):
            return False
        stretch = None if after is None else self._events.outline(after)
        if stretch and stretch.whole:
            last, more = stretch.last, stretch.more
            ended = self._db.read(lambda tx: tx.rows_in(_AWAITED.where(_THESE), sorted(stretch.ended)))
        else:
            last, more = self._events.head(), False
            ended = self._db.read(lambda tx: list(tx.rows(_AWAITED.where(_IS_OVER))))

        def make_due(ledger: Ledger) -> None:
            ledger.exclude_others()
            tx, ids = ledger.tx, [row.job_id for row in ended]
            awaited = _UPDATE.where(_at(Stage.AWAITED))
            tx.change_in(awaited, ids, stage=Stage.DUE.value, ended_at=tx.now, due_at=tx.now)

        if ended:
            self._db.change(make_due)
        self._after = last
        return more

    def _claim(self, ledger: Ledger) -> list[Any]:
        ledger.exclude_others()
        tx, account = ledger.tx, self._account
        room: dict[str, int] = {}
        claimed, dropped, postponed = [], [], []
        for row in tx.rows(_DUE, now=tx.now):
            if row.stage == Stage.SENT or not account or refusal(account, row.owner, row.address):
                dropped.append(row.job_id)
            elif tx.now > row.ended_at + _STALE_SECONDS:
                log.warning("The message that job %d has ended is a day late, and is dropped", row.job_id)
                dropped.append(row.job_id)
            else:
                if row.owner not in room:
                    room[row.owner] = account.notices_per_hour - tx.scalar(
                        _RECENT, whose=row.owner, now=tx.now
                    )
                room[row.owner] -= 1
                if room[row.owner] >= 0:
                    claimed.append(row)
                else:
                    postponed.append(row.job_id)
        tx.change_in(notices.delete().where(_THESE), dropped)
        tx.change_in(_UPDATE, postponed, stage=Stage.DUE.value, due_at=tx.now + _HOUR)
        ids = [row.job_id for row in claimed]
        tx.change_in(_UPDATE, ids, stage=Stage.CLAIMED.value, due_at=tx.now + CLAIM_SECONDS)
        return claimed

    def _compose(self, row: Any) -> Notice | None:
        try:
            job = self._monitoring.status(Caller(Role.USER, row.owner), row.job_id)
        except (NotFound, Unavailable):
            return None  # it is in a Provenance DB that may come back
        if job["Status"] in FINAL:
            return Notice(row.job_id, row.address, describe(job))
        # It has been rescheduled, and may end again before this is written, so all are looked at afresh.
        self._move([row.job_id], Stage.AWAITED, 0)
        self._after = None
        return None

    def _move(self, ids: Sequence[int], stage: Stage, seconds: float) -> None:
        def move(ledger: Ledger) -> None:
            ledger.exclude_others()
            ledger.tx.change_in(_UPDATE, ids, stage=stage.value, due_at=ledger.tx.now + seconds)

        self._db.change(move)
