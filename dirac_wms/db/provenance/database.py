"""Opens the Provenance DB, which may be out of reach at any time."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, Conflict, Unavailable
from dirac_wms.db import migrations
from dirac_wms.db.database import SERVER_SILENCE_SECONDS, Database, Transaction
from dirac_wms.db.installation import Fact, are_a_pair, facts_if_any, set_facts
from dirac_wms.db.provenance import all_tables
from dirac_wms.db.provenance.prefix import table_names
from dirac_wms.db.tables import counters

T = TypeVar("T")

_AT_ONCE = 6
# With every slot in use, and no call ending for this long, the database counts as out of reach.
STALL_SECONDS = 5.0


def upgrade(database: Database) -> None:
    """Brings a Provenance DB to the current schema. Safe to interrupt, and from several servers at once."""
    try:
        names = database.read(lambda tx: table_names(tx.connection))
    except sa.exc.DatabaseError as error:
        raise BadInput(f"{database.url} can't be opened: {error.orig}") from None
    if "alembic_version" in names:
        raise BadInput(f"{database.url} is not a Provenance DB: that needs a database of its own")
    migrations.upgrade(database, Path(__file__).parent, all_tables.metadata)


def require_own(archive: Database, job_db: Database) -> None:
    """Refuses one that has been copied elsewhere, or that goes with another Job DB."""
    found = archive.read(facts_if_any)
    if Fact.MOVED_TO in found:
        raise Conflict(
            f"the Provenance DB {archive.url} is stale: its data was moved to {found[Fact.MOVED_TO]}. "
            "Give the settings whose provenance_url or database_url names that"
        )
    is_used = Fact.ID in found or _counter(archive, "recorded")
    if is_used and not are_a_pair(job_db.read(facts_if_any), found):
        raise Conflict(
            f"the Provenance DB {archive.url} belongs to another installation than the Job DB {job_db.url}, "
            "or to another restore of it: set provenance_url to the one that goes with that"
        )


def pair_with(archive: Database, job_db: Database) -> None:
    """Gives it the Job DB's identity, once."""
    if Fact.ID not in archive.read(facts_if_any):
        known = job_db.read(facts_if_any)
        archive.write(
            lambda tx: set_facts(tx, {key: known.get(key, "") for key in (Fact.ID, Fact.RESTORED_AT)})
        )


def require_whole(archive: Database, job_db: Database) -> None:
    """An empty or older one would give wrong totals, and part what is archived next from the rest."""
    # In this order, since a batch is recorded before it is cleared.
    cleared, recorded = _counter(job_db, "archived"), _counter(archive, "recorded")
    if recorded < cleared:
        raise Unavailable(
            f"the Provenance DB {archive.url} has {recorded} of {cleared} batches of archived jobs: set "
            "provenance_url to the one that has them or, if they are gone for good, ignore_lost_archive"
        )


def _counter(database: Database, name: str) -> int:
    def read(tx: Transaction) -> int:
        if not sa.inspect(tx.connection).has_table(counters.name):
            return 0
        return tx.scalar(sa.select(counters.c.value).where(counters.c.name == name)) or 0

    return database.read(read)


class ProvenanceDb(Database):
    """Upgrades itself when it is first reached, so that a server can start without it.

    Only a few threads are let in at once, so a host that hangs can't tie up all that serve requests.
    """

    def __init__(
        self,
        url: str,
        clock: Callable[[], float] | None = None,
        job_db: Database | None = None,
        may_lack_jobs: bool = False,
    ) -> None:
        """It counts as out of reach for as long as it lacks what `job_db` has archived."""
        super().__init__(url, clock, connections=_AT_ONCE, silence_seconds=SERVER_SILENCE_SECONDS)
        self._job_db = job_db
        self._may_lack_jobs = may_lack_jobs
        self._slot_freed = threading.Condition()
        self._inside: set[int] = set()
        self._moved_at = 0.0
        self._is_upgraded = False

    def read(self, work: Callable[[Transaction], T]) -> T:
        with self._slot():
            return super().read(work)

    def write(self, work: Callable[[Transaction], T]) -> T:
        with self._slot():
            return super().write(work)

    def _prepare(self) -> None:
        if not self._job_db:
            return upgrade(self)
        try:
            require_own(self, self._job_db)
        except sa.exc.DatabaseError as error:
            raise BadInput(f"{self.url} can't be opened: {error.orig}") from None
        upgrade(self)
        if not self._may_lack_jobs:
            require_whole(self, self._job_db)
        return pair_with(self, self._job_db)

    @contextlib.contextmanager
    def _slot(self) -> Iterator[None]:
        thread = threading.get_ident()
        if thread in self._inside:  # as for the upgrade's own transactions
            yield
            return
        with self._slot_freed:
            while len(self._inside) >= (_AT_ONCE if self._is_upgraded else 1):
                if (patience := self._moved_at + STALL_SECONDS - time.monotonic()) <= 0:
                    raise Unavailable("the Provenance DB is not available: it does not answer")
                self._slot_freed.wait(patience)
            self._inside.add(thread)
            self._moved_at = time.monotonic()
        try:
            if not self._is_upgraded:
                self._prepare()
                self._is_upgraded = True
            yield
        except Unavailable as error:
            raise Unavailable(error.message.replace("the database is", "the Provenance DB is", 1)) from error
        finally:
            with self._slot_freed:
                self._inside.remove(thread)
                self._moved_at = time.monotonic()
                self._slot_freed.notify_all()
