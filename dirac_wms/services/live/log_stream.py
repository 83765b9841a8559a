"""Brings a running payload's log to the server in windows, which are byte ranges of a fixed size.

A follower keeps open the window that it reads in and the next, and the pilot fills just those. So a payload
that floods its log sends no more than is read, and one that nobody follows sends nothing.
"""

import secrets
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables.live_tables import log_chunks, log_windows
from dirac_wms.services.jobdb.attempts import is_open
from dirac_wms.services.jobdb.ledger import JobDb, Ledger
from dirac_wms.services.jobdb.payload_commands import Wanted, edit_orders
from dirac_wms.wire.live import MAX_WINDOWS, WINDOW_BYTES, Stream, Window

OPEN_SECONDS = 20.0
_CHUNKS_A_READ = 5000
_SWEPT_AT_ONCE = 20

_WINDOWS = sa.select(log_windows).where(log_windows.c.job_id == sa.bindparam("job"))
_EXPIRED = sa.select(log_windows.c.id, log_windows.c.job_id).where(
    log_windows.c.expires_at < sa.bindparam("now")
)
_RENEW = log_windows.update().where(log_windows.c.id.in_(KEYS))
_DROP_WINDOWS = log_windows.delete().where(log_windows.c.id.in_(KEYS))
_DROP_CHUNKS = log_chunks.delete().where(log_chunks.c.window_id.in_(KEYS))
_FILL = log_windows.update().where(
    log_windows.c.id == sa.bindparam("window"),
    log_windows.c.job_id == sa.bindparam("job"),
    log_windows.c.number == sa.bindparam("attempt"),
    log_windows.c.filled_to == sa.bindparam("offset"),
    log_windows.c.start >= sa.bindparam("lowest"),
)
_CHUNKS = (
    sa.select(log_chunks.c.ends_at, log_chunks.c.data)
    .where(log_chunks.c.window_id == sa.bindparam("window"), log_chunks.c.ends_at > sa.bindparam("offset"))
    .order_by(log_chunks.c.ends_at)
    .limit(_CHUNKS_A_READ)
)


class LogView:
    """A follower's two windows, among the rows of its job's."""

    def __init__(self, rows: Sequence[Any], number: int, stream: Stream, offset: int) -> None:
        self._offset = offset
        first = offset - offset % WINDOW_BYTES
        found = {row.start: row for row in rows if (row.number, row.stream) == (number, stream)}
        self.rows = [found[start] for start in (first, first + WINDOW_BYTES) if start in found]
        self.missing = [start for start in (first, first + WINDOW_BYTES) if start not in found]

    def needs_renewal(self, now: float) -> bool:
        return any(row.expires_at < now + OPEN_SECONDS / 2 for row in self.rows)

    def read(self, tx: Transaction) -> bytes:
        """All that has come, from the offset to the first gap."""
        offset, pieces = self._offset, []
        for row in self.rows:
            if row.start <= offset < row.filled_to:
                for ends_at, data in tx.rows(_CHUNKS, window=row.id, offset=offset):
                    pieces.append(data[offset - ends_at :])
                    offset = ends_at
        return b"".join(pieces)


def keep_open(ledger: Ledger, job_id: int, number: int, stream: Stream, offset: int) -> None:
    tx, job = ledger.tx, ledger.lock([job_id]).get(job_id)
    if not job or not is_open(job, number):
        return
    rows = tx.rows(_WINDOWS, job=job_id)
    view, expires_at = LogView(rows, number, stream, offset), tx.now + OPEN_SECONDS
    tx.change_in(_RENEW, [row.id for row in view.rows], expires_at=expires_at)
    if not view.missing:
        return
    new: list[Window] = [{"id": secrets.randbits(53), "stream": stream, "start": at} for at in view.missing]
    others = sorted((row for row in rows if row not in view.rows), key=lambda row: -row.expires_at)
    _close(ledger, others[MAX_WINDOWS - 2 :])
    log_windows_rows = [{"id": w["id"], "start": w["start"], "filled_to": w["start"]} for w in new]
    tx.insert(
        log_windows, log_windows_rows, job_id=job_id, number=number, stream=stream, expires_at=expires_at
    )
    edit_orders(ledger, [job_id], lambda orders: orders.windows.extend(new), number)


def fill(ledger: Ledger, job_id: int, number: int, window_id: int, offset: int, data: bytes) -> None:
    """Keeps a chunk if it is the next that this attempt's window lacks, so a repeated one is harmless."""
    end = offset + len(data)
    place = {"window": window_id, "job": job_id, "attempt": number, "offset": offset}
    if data and ledger.tx.execute(_FILL, **place, lowest=end - WINDOW_BYTES, filled_to=end).rowcount:
        ledger.tx.insert_row(log_chunks, window_id=window_id, ends_at=end, data=data)
        ledger.notification.followed.add(job_id)


def close_expired(db: JobDb) -> bool:
    """A background duty."""
    seen = db.read(lambda tx: tx.rows(_EXPIRED.limit(_SWEPT_AT_ONCE), now=tx.now))

    def close(ledger: Ledger) -> None:
        ledger.lock(row.job_id for row in seen)
        still = _EXPIRED.where(log_windows.c.id.in_([row.id for row in seen]))
        _close(ledger, ledger.tx.rows(still, now=ledger.tx.now))

    if seen:
        db.change(close)
    return len(seen) == _SWEPT_AT_ONCE


def _close(ledger: Ledger, rows: Sequence[Any]) -> None:
    ids = [row.id for row in rows]

    def edit(orders: Wanted) -> None:
        orders.windows = [window for window in orders.windows if window["id"] not in ids]

    edit_orders(ledger, sorted({row.job_id for row in rows}), edit)
    ledger.tx.change_in(_DROP_WINDOWS, ids)
    ledger.tx.change_in(_DROP_CHUNKS, ids)
