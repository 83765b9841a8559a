"""Transactions: one plain function each, repeated whole after a deadlock or a lost race."""

import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from dirac_wms.core.errors import Unavailable
from dirac_wms.core.pacing import without_waiting
from dirac_wms.db import engine as engines
from dirac_wms.db.mysql_settings import STATEMENT_LOG_ERROR, complaint
from dirac_wms.db.writer import Writer

T = TypeVar("T")

CHUNK_ROWS = 2000
# A server whose host has vanished in mid-transaction keeps every other waiting for this long.
SERVER_SILENCE_SECONDS = 60
_TRIES = 8
_LOCK_WAIT_TIMEOUT, _DEADLOCK, _DUPLICATE_KEY = 1205, 1213, 1062
# To PyMySQL the errors of MySQL's files, as on a full disk, are internal ones.
_OUTAGES = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.InternalError)
_MYSQL_NOW = sa.text("SELECT UNIX_TIMESTAMP(NOW(6))")


class LostRace(Exception):
    """What a transaction read has changed under it. It is rolled back and run again."""


def chunks(items: Sequence[T], size: int = CHUNK_ROWS) -> Iterator[Sequence[T]]:
    for start in range(0, len(items), size):
        yield items[start : start + size]


def as_tuples(table: sa.Table, rows: Sequence[Mapping[str, Any]]) -> list[tuple[Any, ...]]:
    """In the table's column order, with None for what a row leaves out."""
    if not rows:
        return []
    names = table.c.keys()
    if unknown := set().union(*rows).difference(names):
        raise KeyError(f"the table {table.name} has no column {min(unknown)}")
    return [tuple(map(row.get, names)) for row in rows]


class Transaction:
    def __init__(self, connection: sa.Connection, clock: Callable[[], float] | None) -> None:
        self.connection = connection
        self.is_mysql = connection.dialect.name == "mysql"
        self._clock = clock
        self._now: float | None = None

    @property
    def now(self) -> float:
        """The database's clock, read once for the transaction."""
        if self._now is None:
            self._now = self._clock() if self._clock else float(self.scalar(_MYSQL_NOW))
        return self._now

    def execute(self, statement: sa.Executable, /, **values: Any) -> sa.CursorResult[Any]:
        return self.connection.execute(statement, values)

    def rows(self, statement: sa.Executable, /, **values: Any) -> Sequence[Any]:
        return self.connection.execute(statement, values).all()

    def row(self, statement: sa.Executable, /, **values: Any) -> Any:
        """The first row, or None."""
        return self.connection.execute(statement, values).first()

    def scalar(self, statement: sa.Executable, /, **values: Any) -> Any:
        return self.connection.execute(statement, values).scalar()

    def rows_in(self, statement: sa.Executable, keys: Sequence[Any], /, **values: Any) -> list[Any]:
        """Runs a statement that has an `IN` over the parameter `keys`, in bounded chunks."""
        return [row for chunk in chunks(keys) for row in self.rows(statement, keys=chunk, **values)]

    def change_in(self, statement: sa.Executable, keys: Sequence[Any], /, **values: Any) -> int:
        """Likewise for an UPDATE or DELETE. Returns the number of rows that matched."""
        return sum(self.execute(statement, keys=chunk, **values).rowcount for chunk in chunks(keys))

    def each(self, statement: sa.Executable, rows: Sequence[Mapping[str, Any]]) -> None:
        for chunk in chunks(rows):
            self.connection.execute(statement, chunk)

    def insert(self, table: sa.Table, rows: Sequence[Mapping[str, Any]], /, **common: Any) -> None:
        """Inserts plain values by column name, with those that all the rows have in `common`.

        A column that is left out is NULL, or takes the next id.
        """
        self.insert_tuples(table, as_tuples(table, [{**common, **row} for row in rows] if common else rows))

    def insert_row(self, table: sa.Table, /, **values: Any) -> None:
        self.insert(table, [values])

    def insert_tuples(self, table: sa.Table, rows: Sequence[tuple[Any, ...]]) -> None:
        """In the table's column order. Only for rows that every job has, and for copying whole tables.

        On SQLite a row of `jobs` takes 7 microseconds of CPU time this way, and 12 by name.
        Making a `Job` of one takes 0.7 by position, and 10 by name.
        """
        key = (table.name, self.is_mysql)
        if key not in _INSERTS:
            dialect = type(self.connection.dialect)(paramstyle="format" if self.is_mysql else "qmark")  # type: ignore[call-arg]
            _INSERTS[key] = str(table.insert().compile(dialect=dialect))
        for chunk in chunks(rows):
            if self.is_mysql and table.name in _SHORT_ROWS:
                self._insert_literals(_INSERTS[key], chunk)
            else:
                self.connection.exec_driver_sql(_INSERTS[key], list(chunk))

    def _insert_literals(self, statement: str, rows: Sequence[tuple[Any, ...]]) -> None:
        """What PyMySQL would send, but it escapes each distinct value once and not once for each row."""
        driver: Any = self.connection.connection.dbapi_connection
        columns = []
        for column in zip(*rows, strict=True):
            literals = {
                value: str(value) if type(value) is int else driver.escape(value) for value in set(column)
            }
            columns.append(map(literals.__getitem__, column))
        values = "),(".join(map(",".join, zip(*columns, strict=True)))
        text = f"{statement.rpartition(' VALUES ')[0]} VALUES ({values})"
        self.connection.exec_driver_sql(text, execution_options={"no_parameters": True})


# The busiest tables, a chunk of which always fits a packet.
_SHORT_ROWS = frozenset({"jobs", "history", "attempts", "results"})
_INSERTS: dict[tuple[str, bool], str] = {}
KEYS: sa.BindParameter[Any] = sa.bindparam("keys", expanding=True)
# MariaDB may prefer the state's index for `id IN (...) AND state = ...`, and then locks out of order.
FORCE_PRIMARY = "FORCE INDEX (PRIMARY)"


class Database:
    """Both methods block, and raise Unavailable when the database is out of reach or full."""

    def __init__(
        self,
        url: str,
        clock: Callable[[], float] | None = None,
        connections: int = 16,
        silence_seconds: int = 8 * 3600,
    ) -> None:
        self.url = engines.parse_url(url)
        self._writer: Writer | None = None
        self._readers_block_writers = False
        if self.url.get_backend_name() == "sqlite":
            self._readers_block_writers = engines.on_network_file_system(Path(self.url.database or ""))
            self.engine = engines.sqlite_engine(self.url, connections, wal=not self._readers_block_writers)
            self._writer = Writer()
            clock = clock or time.time
        else:
            self.engine = engines.mysql_engine(self.url, connections, silence_seconds)
        self._clock = clock

    def read(self, work: Callable[[Transaction], T]) -> T:
        if self._writer and self._readers_block_writers:
            return self._writer.submit(lambda: self._run(work, "BEGIN")).result()
        return self._run(work, "BEGIN")

    def write(self, work: Callable[[Transaction], T]) -> T:
        """Returns once the commit is on disk. `work` may run several times, and must not nest another."""
        if self._writer:
            return self._writer.submit(lambda: self._run(work, "BEGIN IMMEDIATE")).result()
        return self._run(work, "")

    def close(self) -> None:
        if self._writer:
            self._writer.shutdown()
        self.engine.dispose()

    def _run(self, work: Callable[[Transaction], T], sqlite_begin: str) -> T:
        for tried in range(_TRIES):
            committing = False
            try:
                with without_waiting(), self.engine.connect() as connection:
                    if self._writer:
                        connection.exec_driver_sql(sqlite_begin)
                    result = work(Transaction(connection, self._clock))
                    committing = True
                    connection.commit()
                    return result
            except LostRace:
                pass
            except sa.exc.DBAPIError as error:
                if _code(error) == STATEMENT_LOG_ERROR:
                    raise unavailable(error) from error
                # A commit whose answer was lost may have happened, so only the caller can repeat it.
                if not (_is_race(error) or (error.connection_invalidated and not committing and not tried)):
                    if error.connection_invalidated or isinstance(error, _OUTAGES):
                        raise unavailable(error) from error
                    raise
            time.sleep(random.uniform(0, 0.004 * 2**tried))
        raise Unavailable("the database is too busy: try again")


def unavailable(error: sa.exc.DBAPIError) -> Unavailable:
    if _code(error) == STATEMENT_LOG_ERROR:
        return Unavailable(complaint("binlog_format", "STATEMENT"))
    return Unavailable(f"the database is not available: {error.orig}")


def _is_race(error: sa.exc.DBAPIError) -> bool:
    return _code(error) in (_LOCK_WAIT_TIMEOUT, _DEADLOCK, _DUPLICATE_KEY)


def _code(error: sa.exc.DBAPIError) -> object:
    return error.orig.args[0] if error.orig and error.orig.args else None
