"""Brings a database to the current schema with Alembic."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command, op
from alembic.config import Config
from alembic.util import CommandError

from dirac_wms.core.errors import BadInput, Unavailable
from dirac_wms.db import mysql_settings, tablespaces
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.tables import all_tables
from dirac_wms.db.types import TABLE_OPTIONS

# A lock's name has at most 64 characters, and MySQL 9.6 has no MD5.
_LOCK = sa.text("SELECT GET_LOCK(SHA2(CONCAT('dirac-wms ', DATABASE()), 224), 300)")
_UNLOCK = sa.text("SELECT RELEASE_LOCK(SHA2(CONCAT('dirac-wms ', DATABASE()), 224))")
# Alembic keeps the connection that it works on in its modules.
_ALEMBIC = threading.Lock()


def upgrade(
    database: Database,
    scripts: Path = Path(__file__).parent,
    metadata: sa.MetaData = all_tables.metadata,
) -> None:
    """Safe to interrupt, and to run from several servers at once. The defaults are the Job DB's."""
    try:
        database.write(lambda tx: _upgrade(tx, scripts, metadata))
    except CommandError as error:
        raise BadInput(f"{database.url} was written by a newer release of dirac-wms: {error}") from None
    except sa.exc.DatabaseError as error:
        raise BadInput(f"{database.url} can't be opened: {error.orig}") from None


def _upgrade(tx: Transaction, scripts: Path, metadata: sa.MetaData) -> None:
    config = Config(attributes={"connection": tx.connection})
    config.set_main_option("script_location", str(scripts).replace("%", "%%"))
    if tx.is_mysql:
        mysql_settings.require_usable(tx.connection)
    with _turn_at_schema(tx):
        with _ALEMBIC:
            command.upgrade(config, "head")
        tablespaces.enlarge(tx, metadata)
        tx.connection.commit()


def mend_files(database: Database, metadata: sa.MetaData) -> None:
    """For a running server, under which somebody may rebuild a table."""

    def mend(tx: Transaction) -> None:
        if tablespaces.at_risk(tx, metadata):
            with _turn_at_schema(tx):
                tablespaces.enlarge(tx, metadata)

    database.read(mend)


@contextlib.contextmanager
def _turn_at_schema(tx: Transaction) -> Iterator[None]:
    if tx.is_mysql and not tx.scalar(_LOCK):
        raise Unavailable("another server is still upgrading the database")
    try:
        yield
    finally:
        # A lost connection has let go of it, and would raise another error in place of that one.
        if tx.is_mysql and not tx.connection.invalidated:
            tx.execute(_UNLOCK)


def create_table(name: str, *parts: sa.schema.SchemaItem, **options: Any) -> sa.Table:
    """For migrations. MySQL commits each CREATE by itself, so one may exist from an interrupted upgrade."""
    table = sa.Table(name, sa.MetaData(), *parts, **TABLE_OPTIONS, **options)
    table.create(op.get_bind(), checkfirst=True)
    for index in table.indexes:
        index.create(op.get_bind(), checkfirst=True)
    return table


def each(make: Callable[..., sa.Column[Any]], names: str, kind: object) -> list[sa.Column[Any]]:
    """Columns that differ only in their names."""
    return [make(name, kind) for name in names.split()]


def add_column(table: str, column: sa.Column[Any]) -> None:
    """Likewise."""
    if column.name not in {known["name"] for known in sa.inspect(op.get_bind()).get_columns(table)}:
        op.add_column(table, column)


def add_counters(**values: int) -> None:
    """Likewise."""
    counters = sa.table("counters", sa.column("name"), sa.column("value"))
    known = set(op.get_bind().scalars(sa.select(counters.c.name)))
    op.bulk_insert(counters, [{"name": name, "value": values[name]} for name in values.keys() - known])
