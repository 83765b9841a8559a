"""Registers this server among those of one MySQL database, renews its lease and takes free duties."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict

import sqlalchemy as sa

from dirac_wms.core.errors import Unavailable
from dirac_wms.db.counters import counter
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables.server_tables import bulletins, duty_holders, servers
from dirac_wms.services.common.duties import Duty
from dirac_wms.services.common.lease_grace import HARMLESS
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.counts import replace_rows
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.servers.bulletins import Bulletins
from dirac_wms.services.servers.roles import Services

log = logging.getLogger(__name__)

# The part of its lease after which a server renews it.
RENEWED_AFTER = 0.25
_POLL_SECONDS = 0.2
# However much happens, a server writes no more than one bulletin in this time.
_REST_SECONDS = 0.05
_RENEW = servers.update().where(servers.c.id == sa.bindparam("server"))
_HELD = (
    sa.select(*duty_holders.c["duty", "server_id"])
    .join(servers, servers.c.id == duty_holders.c.server_id)
    .where(servers.c.expires_at > sa.bindparam("now"))
)


class Membership:
    """A lease only saves doing work twice. Duties stay safe when a frozen holder wakes in mid-pass."""

    def __init__(self, db: JobDb, duties: Sequence[Duty], settings: ServerSettings) -> None:
        self.id = secrets.token_hex(8)
        self._db = db
        self._services = Services(settings.services)
        self._lease_seconds = settings.duty_lease_seconds
        self._pilot_lease_seconds = settings.lease_seconds
        self._told_delay = 0.0
        self._duties = [duty for duty in duties if not duty.everywhere]
        self._wanted = {duty.name for duty in self._duties if self._services.include_duty(duty.name)}
        self._held: set[str] = set()
        self._renew_at = 0.0
        self._known: set[str] = set()  # the servers that were up at the last renewal
        self._row: dict[str, Any] = {}
        self._poll_seconds = min(settings.poll_seconds, _POLL_SECONDS, self._lease_seconds / 6)
        self._wake, self._stopping = threading.Event(), threading.Event()
        self._bulletins = Bulletins(db, self.id, self._wake.set)
        self._thread = threading.Thread(target=self._loop, name="server lease", daemon=True)

    def join(
        self, place: str, url: str, setup: str, admit: Callable[[Sequence[Any], float], None]
    ) -> list[str]:
        """`admit` gets the other places' rows and the time, and may refuse.

        The server that was at this place before is over, so its duties are free at once. Returns such ids.
        """
        services = ",".join(self._services.chosen)

        def enter(tx: Transaction) -> list[str]:
            counter(tx, "servers", lock=True)
            rows = [row for row in tx.rows(sa.select(servers)) if row.id != self.id]
            admit([row for row in rows if row.place != place], tx.now)
            forget(tx, [row.id for row in rows if row.place == place or (row.expires_at or 0) <= tx.now])
            self._row = {"id": self.id, "place": place, "url": url, "services": services, "setup": setup}
            self._row |= {"started_at": tx.now, "bulletin": 0}
            self._extend(tx)
            return [row.id for row in rows if row.place == place]

        earlier = self._db.write(enter)
        for duty in self._duties:
            duty.permit(0)
        self._db.notifier.subscribe(self._bulletins.hear)
        with contextlib.suppress(Unavailable):  # it has joined, and its thread does the rest
            self.run_once()
        return earlier

    @property
    def has_company(self) -> bool:
        return bool(self._known - {self.id})

    def start(self) -> None:
        self._thread.start()

    def leave(self) -> None:
        """Once the duties have stopped. The others take them over without waiting for the lease."""
        self._stopping.set()
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(self._lease_seconds)
        else:
            self._sign_off()

    def run_once(self) -> None:
        rows, now = self._bulletins.exchange()
        up = {row.id for row in rows if (row.expires_at or 0) > now}
        delay = self._db.delays.seconds(self._pilot_lease_seconds)
        delay_changed = abs(delay - self._told_delay) > HARMLESS * self._pilot_lease_seconds
        if now >= self._renew_at or up != self._known or delay_changed:
            # Counted from before the database's own reading, so it ends here first.
            until = time.monotonic() + self._lease_seconds
            held = self._db.write(self._renew)
            self._renew_at, self._known = now + self._lease_seconds * RENEWED_AFTER, up
            self._told_delay = delay
            for duty in self._duties:
                duty.permit(until if duty.name in held else 0)
            if held != self._held and len(rows) > 1:
                log.info("this server's duties are now: %s", ", ".join(sorted(held)) or "none")
            self._held = held

    def _extend(self, tx: Transaction) -> None:
        values = {
            "expires_at": tx.now + self._lease_seconds,
            "delay_seconds": self._db.delays.seconds(self._pilot_lease_seconds),
        }
        if not tx.execute(_RENEW, server=self.id, **values).rowcount:
            tx.execute(servers.insert(), **values, **self._row)

    def _renew(self, tx: Transaction) -> set[str]:
        counter(tx, "servers", lock=True)
        self._extend(tx)
        holders = dict(map(tuple, tx.rows(_HELD, now=tx.now)))
        rows = [{"duty": name, "server_id": self.id} for name in sorted(self._wanted - holders.keys())]
        replace_rows(tx, duty_holders, rows)
        return {name for name in self._wanted if holders.get(name, self.id) == self.id}

    def _loop(self) -> None:
        last_complaint = ""
        while not self._stopping.wait(_REST_SECONDS):
            self._wake.clear()
            try:
                self.run_once()
                last_complaint = ""
            except Exception as error:
                if str(error) != last_complaint:
                    log.error("the server's lease: %s", error, exc_info=not isinstance(error, Unavailable))
                last_complaint = str(error)
            self._wake.wait(self._poll_seconds)
        self._sign_off()

    def _sign_off(self) -> None:
        try:
            self._bulletins.exchange()
            self._db.write(lambda tx: tx.execute(_RENEW, server=self.id, expires_at=None))
        except Unavailable as error:
            log.warning("other servers must wait for this one's lease to run out: %s", error)


def forget(tx: Transaction, ids: Sequence[str]) -> None:
    for key in (servers.c.id, bulletins.c.server_id, duty_holders.c.server_id):
        tx.change_in(key.table.delete().where(key.in_(KEYS)), ids)


class ServerRecord(TypedDict):
    Place: str
    URL: str
    State: Literal["up", "silent", "stopped"]
    Started: str
    Services: list[str]
    Duties: list[str]


def server_records(tx: Transaction) -> list[ServerRecord]:
    holders = tx.rows(sa.select(duty_holders).order_by(duty_holders.c.duty))
    records: list[ServerRecord] = []
    for row in tx.rows(sa.select(servers).order_by(servers.c.started_at)):
        is_up = (row.expires_at or 0) > tx.now
        records.append(
            {
                "Place": row.place,
                "URL": row.url,
                "State": "up" if is_up else "silent" if row.expires_at else "stopped",
                "Started": iso_time(row.started_at),
                "Services": row.services.split(","),
                "Duties": [held.duty for held in holders if is_up and held.server_id == row.id],
            }
        )
    return records
