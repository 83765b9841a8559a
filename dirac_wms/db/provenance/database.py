"""Opens the Provenance DB, which may be out of reach at any time."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, Unavailable
from dirac_wms.db import migrations
from dirac_wms.db.database import Database, Transaction

T = TypeVar("T")

_SLOW_SECONDS = 1
_PAUSE_SECONDS = 10


def upgrade(database: Database) -> None:
    """Brings a Provenance DB to the current schema. Safe to interrupt, and from several servers at once."""
    try:
        names = database.read(lambda tx: sa.inspect(tx.connection).get_table_names())
    except sa.exc.DatabaseError as error:
        raise BadInput(f"{database.url} can't be opened: {error.orig}") from None
    if "alembic_version" in names:
        raise BadInput(f"{database.url} is not a Provenance DB: that needs a database of its own")
    migrations.upgrade(database, Path(__file__).parent)


class ProvenanceDb(Database):
    """Upgrades itself when it is first reached, so that a server can start without it."""

    def __init__(self, url: str, clock: Callable[[], float] | None = None) -> None:
        super().__init__(url, clock, connections=4)
        self._upgrading = threading.RLock()
        self._begun = False
        self._paused_until = 0.0
        self._trouble = ""

    def read(self, work: Callable[[Transaction], T]) -> T:
        return self._guarded(super().read, work)

    def write(self, work: Callable[[Transaction], T]) -> T:
        return self._guarded(super().write, work)

    def _guarded(self, run: Callable[[Callable[[Transaction], T]], T], work: Callable[[Transaction], T]) -> T:
        began = time.monotonic()
        if began < self._paused_until:
            raise Unavailable(self._trouble)
        try:
            self._upgrade_once()
            return run(work)
        except Unavailable as error:
            self._trouble = error.message.replace("the database is", "the Provenance DB is", 1)
            # A host that doesn't answer would otherwise tie up every thread that serves requests.
            if time.monotonic() - began > _SLOW_SECONDS:
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
            raise Unavailable(self._trouble) from error

    def _upgrade_once(self) -> None:
        with self._upgrading:
            if self._begun:  # also for the upgrade's own transactions
                return
            if time.monotonic() < self._paused_until:
                raise Unavailable(self._trouble)
            self._begun = True
            try:
                upgrade(self)
            except BaseException:
                self._begun = False
                raise
