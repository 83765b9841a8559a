"""Takes jobs back from pilots that have gone silent."""

import contextlib
from collections.abc import Iterable

import sqlalchemy as sa

from dirac_wms.core.errors import Unavailable
from dirac_wms.db.counters import counter, set_counter
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import pilots
from dirac_wms.db.tables.server_tables import servers
from dirac_wms.services.common.lease_grace import HARMLESS
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, Source
from dirac_wms.services.matching.resources import PilotState
from dirac_wms.services.pilots.service import LOCK_PILOTS, UPDATE_PILOTS, lose_jobs_of
from dirac_wms.services.servers.membership import RENEWED_AFTER
from dirac_wms.services.servers.roles import Service

_BATCH = 50
_EXPIRING = sa.select(pilots.c.id).where(pilots.c.lease_expires_at < sa.bindparam("by")).order_by(pilots.c.id)
_MATCH_MAKERS = sa.select(servers.c.expires_at, servers.c.delay_seconds).where(
    servers.c.expires_at > sa.bindparam("since"), servers.c.services.contains(Service.MATCH_MAKER.value)
)
# However short its lease, a pilot may take this long to give a frozen server up and try the next.
_FAILOVER_SECONDS = 10


def excuse(db: JobDb, pilot_ids: Iterable[int], lease_seconds: float) -> None:
    """Renews the leases of pilots whose calls the database has failed, if it can.

    A full disk refuses their reports, but may take this write and the Lease Keeper's, which need no room.
    """

    def renew(tx: Transaction) -> None:
        renewed = tx.now + lease_seconds
        rows = tx.rows_in(LOCK_PILOTS, ids)
        due = [row.id for row in rows if (row.lease_expires_at or renewed) < renewed]
        tx.change_in(UPDATE_PILOTS, due, lease_expires_at=renewed)

    ids = sorted(set(pilot_ids))
    with contextlib.suppress(Unavailable):
        db.write(renew)


class LeaseKeeper:
    """Each pass leaves its time in the database. A long gap shows an outage, in which no pilot could call.

    While servers are only slow, leases run out later by as much as calls have had to wait.
    """

    def __init__(self, db: JobDb, settings: ServerSettings) -> None:
        self._db = db
        self._settings = settings
        self.interval_seconds = min(settings.lease_seconds / 10, 10)

    def run_once(self) -> bool:
        # While another server holds this lock, no pilot is heard. Waiting for it too makes that a gap.
        self._db.change(Ledger.exclude_others)
        seen, expired = self._db.change(self._check)
        self._db.meters.lost_leases.inc(expired)
        return seen == _BATCH

    def _check(self, ledger: Ledger) -> tuple[int, int]:
        """How many pilots looked overdue, and how many of them were."""
        tx, lease_seconds = ledger.tx, self._settings.lease_seconds
        last_pass = counter(tx, "alive", lock=True) / 1000
        set_counter(tx, "alive", int(tx.now * 1000))
        # A pilot calls three times a lease, so it can ride out a shorter gap than this by itself.
        if tx.now - last_pass > lease_seconds / 3:
            renewed = tx.now + lease_seconds
            ids = [row.id for row in tx.rows(_EXPIRING, by=renewed)]
            ids = [row.id for row in tx.rows_in(LOCK_PILOTS, ids) if row.lease_expires_at]
            tx.change_in(UPDATE_PILOTS, ids, lease_expires_at=renewed)
            return 0, 0
        by = tx.now - self._delay_seconds(tx)
        seen = [row.id for row in tx.rows(_EXPIRING.limit(_BATCH), by=by)]
        expired = [row.id for row in tx.rows_in(LOCK_PILOTS, seen) if (row.lease_expires_at or by) < by]
        if expired:
            reason = "The pilot stopped calling, and its lease ran out"
            values = {"state": PilotState.SILENT.value, "lease_expires_at": None, "reason": reason}
            tx.change_in(UPDATE_PILOTS, expired, ended_at=tx.now, **values)
            lose_jobs_of(ledger, dict.fromkeys(expired, reason), Source.LEASE_KEEPER, self._settings)
            ledger.notification.capacity = True
        return len(seen), len(expired)

    def _delay_seconds(self, tx: Transaction) -> float:
        """The longest that any server may have kept a pilot waiting. A silent one may be holding calls."""
        lease_seconds, duty_seconds = self._settings.lease_seconds, self._settings.duty_lease_seconds
        delays = [self._db.delays.seconds(lease_seconds)]
        since = tx.now - lease_seconds - _FAILOVER_SECONDS
        for expires_at, delay_seconds in tx.rows(_MATCH_MAKERS, since=since) if tx.is_mysql else ():
            silence = tx.now - (expires_at - (1 - RENEWED_AFTER) * duty_seconds)
            delays.append((delay_seconds or 0) + (silence if silence > HARMLESS * lease_seconds else 0))
        return max(delays)
