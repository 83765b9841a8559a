"""Carries notifications between servers through the database, at a cost that held calls don't add to."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import pilots
from dirac_wms.db.tables.server_tables import bulletins, servers
from dirac_wms.services.common.notifications import Notification
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.matching.resources import PilotState

KEPT_BULLETINS = 600
# A server whose lease has lapsed may only be slow, but after this long it holds no call from before.
_SILENCE_SECONDS = 300
_FIELDS = [field.name for field in dataclasses.fields(Notification)]
_FROM = bulletins.c.server_id == sa.bindparam("server")
_NEWER = sa.select(bulletins.c.news).where(
    _FROM, bulletins.c.number.between(sa.bindparam("first"), sa.bindparam("last"))
)
_DROP_OLD = bulletins.delete().where(_FROM, bulletins.c.number == sa.bindparam("old"))
_THIS_SERVER = servers.c.id == sa.bindparam("server")
_LAST = sa.select(servers.c.bulletin).where(_THIS_SERVER).with_for_update()
_SET_LAST = servers.update().where(_THIS_SERVER)
_SERVERS = sa.select(servers.c.id, servers.c.expires_at, servers.c.bulletin)
_RUNNING = sa.select(pilots.c.id).where(pilots.c.state == PilotState.RUNNING.value)


@dataclasses.dataclass(slots=True)
class RemoteNotification(Notification):
    """From another server, so it isn't passed on."""


def add_to(notification: Notification, more: Notification) -> None:
    for name in _FIELDS:
        if value := getattr(more, name):
            setattr(notification, name, getattr(notification, name) | value)


class Bulletins:
    """For one thread, besides `hear`. If notifications may have been lost, it wakes every held call."""

    def __init__(self, db: JobDb, server_id: str, on_notification: Callable[[], None]) -> None:
        self._db = db
        self._id = server_id
        self._on_notification = on_notification
        self._lock = threading.Lock()
        self._unsent = Notification()
        self._read: dict[str, int] | None = None  # by server, its last bulletin that was read
        self._live: set[str] = set()

    def hear(self, notification: Notification) -> None:
        if not isinstance(notification, RemoteNotification):
            with self._lock:
                add_to(self._unsent, notification)
            if self._live:
                self._on_notification()

    def exchange(self) -> tuple[Sequence[Any], float]:
        """Sends and receives once. Returns the servers' rows, and the time when they were read."""
        # Taken first: a server that isn't listed afterwards started too late to have missed it.
        with self._lock:
            own, self._unsent = self._unsent, Notification()
        try:
            rows, now, heard = self._db.read(self._receive)
            self._read = {row.id: row.bulletin for row in rows}
            self._live = self._others_alive(rows, now)
            if heard != RemoteNotification():
                self._db.notifier.publish(heard)
            if own != Notification() and self._others_alive(rows, now - _SILENCE_SECONDS):
                self._db.write(lambda tx: self._send(tx, own))
        except Exception:
            with self._lock:
                add_to(self._unsent, own)
            raise
        return rows, now

    def _others_alive(self, rows: Sequence[Any], now: float) -> set[str]:
        return {row.id for row in rows if row.id != self._id and (row.expires_at or 0) > now}

    def _receive(self, tx: Transaction) -> tuple[Sequence[Any], float, RemoteNotification]:
        rows, heard = tx.rows(_SERVERS), RemoteNotification()
        left = {row.id for row in rows if row.expires_at is None}
        # One that crashed may have committed something, and not told of it.
        is_incomplete = bool(self._live - self._others_alive(rows, tx.now) - left)
        for row in rows:
            last = row.bulletin if self._read is None else self._read.get(row.id, 0)
            if row.id != self._id and row.bulletin != last:
                found = tx.rows(_NEWER, server=row.id, first=last + 1, last=row.bulletin)
                is_incomplete |= len(found) != row.bulletin - last
                for (text,) in found:
                    add_to(heard, msgspec.json.decode(text, type=Notification))
        if is_incomplete:
            flags: dict[str, Any] = {name: True for name in _FIELDS if type(getattr(heard, name)) is bool}
            add_to(heard, Notification(**flags, pilots={row.id for row in tx.rows(_RUNNING)}))
        return rows, tx.now, heard

    def _send(self, tx: Transaction, notification: Notification) -> None:
        if (last := tx.scalar(_LAST, server=self._id)) is not None:
            text = msgspec.json.encode(
                {name: value for name in _FIELDS if (value := getattr(notification, name))}
            )
            tx.insert_row(bulletins, server_id=self._id, number=last + 1, news=text.decode())
            tx.execute(_DROP_OLD, server=self._id, old=last + 1 - KEPT_BULLETINS)
            tx.execute(_SET_LAST, server=self._id, bulletin=last + 1)
