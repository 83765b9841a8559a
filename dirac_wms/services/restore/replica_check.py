"""After a restore, finds out which replicas are still on their storage elements."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, NotFound, Unavailable
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import catalogue, replicas
from dirac_wms.services.data.elements import Stores
from dirac_wms.services.data.replicas import THIS_REPLICA, Health, announce
from dirac_wms.services.jobdb.ledger import JobDb, Ledger
from dirac_wms.storage.element import SERVER

log = logging.getLogger(__name__)

_BATCH = 200
_IS_UNCHECKED = replicas.c.state == Health.UNCHECKED.value
_ELEMENTS = sa.select(replicas.c.element).where(_IS_UNCHECKED).distinct()
_NEXT = (
    sa.select(replicas, *catalogue.c["name", "size"])
    .join(catalogue, catalogue.c.id == replicas.c.file_id)
    .where(_IS_UNCHECKED, replicas.c.element == sa.bindparam("at"), replicas.c.file_id > sa.bindparam("last"))
    .order_by(replicas.c.file_id)
    .limit(_BATCH)
)
_JUDGE = replicas.update().where(
    THIS_REPLICA, replicas.c.path == sa.bindparam("at_path"), replicas.c.state == sa.bindparam("was")
)
_COUNTS = sa.select(replicas.c.state, sa.func.count()).group_by(replicas.c.state)
_USABLE = sa.exists().where(replicas.c.file_id == catalogue.c.id, replicas.c.state != Health.BAD.value)


def doubt_remote_replicas(tx: Transaction) -> None:
    remote = replicas.update().where(replicas.c.element != SERVER, replicas.c.state == Health.GOOD.value)
    tx.execute(remote, state=Health.UNCHECKED.value)


def replica_counts(tx: Transaction) -> dict[str, int]:
    return {health.value: 0 for health in Health} | dict(tx.rows(_COUNTS))


def lost_files(tx: Transaction, limit: int) -> list[str]:
    """The first that have no replica left."""
    names = sa.select(catalogue.c.name).where(~_USABLE).order_by(catalogue.c.name).limit(limit)
    return [row.name for row in tx.rows(names)]


def judge(db: JobDb, verdicts: Mapping[Health, Sequence[Any]]) -> None:
    """Each row has a replica's columns and its file's name. One that has changed since is left alone."""

    def write(ledger: Ledger) -> None:
        for health, rows in verdicts.items():
            for row in rows:
                values = {"file": row.file_id, "at": row.element, "at_path": row.path, "was": row.state}
                ledger.tx.execute(_JUDGE, state=health.value, **values)
                announce(ledger, row.name)

    db.change(write)


class ReplicaCheck:
    """It goes by size, and doesn't pull every file through the server. Each reader verifies the checksum."""

    def __init__(self, db: JobDb, stores: Stores) -> None:
        self._db = db
        self._stores = stores
        self._elements: list[str] = []  # that this round has yet to finish with
        self._positions: dict[str, int] = defaultdict(int)
        self.outages: dict[str, str] = {}  # by element

    def run_once(self) -> bool:
        """False at the end of a round, in which each element is tried until it is done or fails."""
        elements = self._elements or [row.element for row in self._db.read(lambda tx: tx.rows(_ELEMENTS))]
        self._elements = [element for element in elements if self._check_some(element)]
        return bool(self._elements)

    def _check_some(self, element: str) -> bool:
        rows = self._db.read(lambda tx: tx.rows(_NEXT, at=element, last=self._positions[element]))
        verdicts, outage = defaultdict(list), ""
        for row in rows:
            # It moves on after a failure too, or one unreadable file would keep the rest unchecked.
            self._positions[element] = row.file_id
            try:
                is_there = self._stores[element].size(row.path) == row.size
            except (NotFound, BadInput):
                is_there = False
            except Unavailable as error:
                outage = error.message
                break
            verdicts[Health.GOOD if is_there else Health.BAD].append(row)
            if not is_there:
                log.warning("the replica of %s on %s is missing or damaged", row.name, element)
        if verdicts:
            judge(self._db, verdicts)
        if outage:
            self.outages[element] = outage
            return False
        # From the start again, for those that were passed over.
        was_at_start = not rows and not self._positions[element]
        if not rows:
            self._positions[element] = 0
        return not was_at_start
