"""Reads both databases as they were at one instant, while servers go on using them."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic.util import CommandError

from dirac_wms.core.errors import BadInput, Unavailable
from dirac_wms.db.backup.copying import copy_rows
from dirac_wms.db.backup.kinds import DatabaseKind
from dirac_wms.db.database import Database, Transaction, unavailable
from dirac_wms.db.engine import file_url
from dirac_wms.db.tables import counters

_HISTORY_LOCK = sa.select(counters).where(counters.c.name == "history").with_for_update()


@contextlib.contextmanager
def snapshots(job_db: Database, provenance_db: Database) -> Iterator[tuple[Transaction, Transaction]]:
    """The pair is what a crash could have left: a job may be in both, but never in neither.

    No job changes between the two beginnings, or the archive could be ahead of the Job DB.
    """
    try:
        with _reader(job_db) as jobs, _reader(provenance_db) as archive:
            with job_db.engine.connect() as lock:
                if jobs.is_mysql:
                    lock.execute(_HISTORY_LOCK)
                else:
                    lock.exec_driver_sql("BEGIN IMMEDIATE")
                # In this order, since the archiver fills the second before it clears the first.
                _begin(jobs)
                _begin(archive)
            yield jobs, archive
    except sa.exc.OperationalError as error:
        raise unavailable(error) from error


def save(snapshot: Transaction, kind: DatabaseKind, path: Path) -> None:
    """Writes a SQLite file at the snapshot's own revision, whatever the source is."""
    path.touch(mode=0o600)
    if not snapshot.is_mysql:
        source: Any = snapshot.connection.connection.dbapi_connection
        try:
            with contextlib.closing(sqlite3.connect(path)) as target:
                source.backup(target)
        except sqlite3.Error as error:
            raise Unavailable(f"{path} can't be written: {error}") from None
    elif revision := kind.revision(snapshot):
        with contextlib.closing(Database(file_url(path))) as database:
            try:
                kind.create(database, revision)
            except CommandError:
                raise BadInput(
                    f"the {kind.title} has the revision {revision}, which this release lacks"
                ) from None
            copy_rows(snapshot, database, kind)


@contextlib.contextmanager
def _reader(database: Database) -> Iterator[Transaction]:
    with database.engine.connect() as connection:
        if connection.dialect.name == "mysql":
            connection.execution_options(isolation_level="REPEATABLE READ")
            # The server gives up on a reader that pauses for a minute, as one does behind a slow target.
            connection.exec_driver_sql("SET net_write_timeout = 3600")
        yield Transaction(connection, None)


def _begin(tx: Transaction) -> None:
    if tx.is_mysql:
        tx.connection.exec_driver_sql("START TRANSACTION WITH CONSISTENT SNAPSHOT")
    else:
        tx.connection.exec_driver_sql("BEGIN")
        # SQLite takes its snapshot at the first read.
        tx.connection.exec_driver_sql("SELECT count(*) FROM sqlite_master").all()
