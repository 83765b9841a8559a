"""Copies every row from one database to another, in bounded memory, and checks the copy."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, Conflict
from dirac_wms.core.limits import MB
from dirac_wms.db.backup.kinds import DatabaseKind
from dirac_wms.db.database import CHUNK_ROWS, Database, Transaction
from dirac_wms.db.migrations import mend_files
from dirac_wms.db.provenance.prefix import table_names

_SEQUENCES = sa.table("sqlite_sequence", sa.column("name"), sa.column("seq"))


# In place of a revision while a copy is under way, so that no server starts on half of the rows.
UNFINISHED = "unfinished-copy"
_BATCH_BYTES = 8 * MB


def has_serial(table: sa.Table) -> bool:
    return bool(table.dialect_options["sqlite"]["autoincrement"])


def last_serial(tx: Transaction, table: sa.Table) -> int:
    if not tx.is_mysql:
        return tx.scalar(sa.select(_SEQUENCES.c.seq).where(_SEQUENCES.c.name == table.name)) or 0
    # MySQL's information_schema may be a day old.
    definition = tx.row(sa.text(f"SHOW CREATE TABLE {_quoted(tx, table)}"))[1]
    found = re.search(r"^\).* AUTO_INCREMENT=([0-9]+)", definition, re.MULTILINE)
    return int(found[1]) - 1 if found else 0


def set_last_serial(tx: Transaction, table: sa.Table, last: int) -> None:
    """On MySQL this commits."""
    if tx.is_mysql:
        tx.execute(sa.text(f"ALTER TABLE {_quoted(tx, table)} AUTO_INCREMENT = {last + 1:d}"))
    else:
        tx.execute(sa.delete(_SEQUENCES).where(_SEQUENCES.c.name == table.name))
        tx.execute(sa.insert(_SEQUENCES), name=table.name, seq=last)


def _quoted(tx: Transaction, table: sa.Table) -> str:
    return tx.connection.dialect.identifier_preparer.format_table(table)


def used_table(database: Database, kind: DatabaseKind) -> str | None:
    """None for a bare schema, and for what an interrupted copy left."""

    def find(tx: Transaction) -> str | None:
        if kind.revision(tx) == UNFINISHED:
            return None
        names = table_names(tx.connection) - {"counters", "installation", kind.version_table}
        first_row = sa.select(sa.literal(1)).limit(1)
        return next((name for name in sorted(names) if tx.row(first_row.select_from(sa.table(name)))), None)

    return database.read(find)


def require_empty(database: Database, kind: DatabaseKind) -> None:
    if name := used_table(database, kind):
        raise Conflict(
            f"{database.url} is not empty: its table {name} has rows. The {kind.title} needs a new database"
        )


def transfer(
    sources: Mapping[DatabaseKind, Transaction],
    targets: Mapping[DatabaseKind, Database],
    last_check: Callable[[], None] = lambda: None,
) -> dict[str, int]:
    """From the current schema to empty databases, which no server opens until all is there.

    Returns the number of rows, by the kind's title.
    """
    for kind, target in targets.items():
        if target.read(kind.revision) != UNFINISHED:
            kind.upgrade(target)
            target.write(partial(kind.stamp, revision=UNFINISHED))
    rows = {kind.title: copy_rows(sources[kind], target, kind) for kind, target in targets.items()}
    last_check()
    for kind, target in reversed(list(targets.items())):
        # Setting a serial has changed its table's creation time.
        mend_files(target, kind.metadata)
        target.write(partial(kind.stamp, revision=kind.revision(sources[kind])))
    return rows


def copy_rows(source: Transaction, target: Database, kind: DatabaseKind) -> int:
    """Replaces the target's rows. Both have the same revision, which may lack some tables and columns."""
    present = sa.inspect(source.connection)
    total = 0
    for table in kind.metadata.sorted_tables:
        if present.has_table(table.name):
            names = [column["name"] for column in present.get_columns(table.name)]
            if unknown := set(names).difference(table.c.keys()):
                raise BadInput(f"the table {table.name} has a column {min(unknown)} that isn't dirac-wms's")
            total += _copy_table(source, target, table, names)
    return total


def _copy_table(source: Transaction, target: Database, table: sa.Table, names: list[str]) -> int:
    query = sa.select(*(table.c[name] for name in names))
    # Most tables are empty, and each commit waits for the disk.
    if target.read(lambda tx: tx.row(query.limit(1))):
        target.write(lambda tx: tx.execute(table.delete()))
    sent = _Digest()
    for batch in _batches(source, query):
        sent.add(batch)
        rows = [dict(zip(names, row, strict=True)) for row in batch]
        try:
            target.write(lambda tx: tx.each(table.insert(), rows))  # noqa: B023
        except sa.exc.DBAPIError as error:
            raise BadInput(f"{target.url} refuses a row of {table.name}: {error.orig}") from None

    def read_back(tx: Transaction) -> _Digest:
        digest = _Digest()
        for batch in _batches(tx, query):
            digest.add(batch)
        return digest

    found = target.read(read_back)
    if (found.rows, found.sum) != (sent.rows, sent.sum):
        raise Conflict(
            f"the table {table.name} in {target.url} differs from its source: "
            f"{sent.rows} rows were written, and {found.rows} read back"
        )
    if has_serial(table) and (last := last_serial(source, table)):
        target.write(partial(set_last_serial, table=table, last=last))
    return sent.rows


def _batches(tx: Transaction, query: sa.Executable) -> Iterator[list[tuple[Any, ...]]]:
    batch, size = [], 0
    with tx.connection.execute(query, execution_options={"yield_per": 16}) as rows:
        for row in rows:
            batch.append(tuple(row))
            size += sum(len(value) for value in row if type(value) in (str, bytes))
            if len(batch) == CHUNK_ROWS or size > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


class _Digest:
    """A sum, since the two databases order rows differently. It means something only in this process."""

    def __init__(self) -> None:
        self.rows = self.sum = 0

    def add(self, batch: list[tuple[Any, ...]]) -> None:
        self.rows += len(batch)
        self.sum += sum(map(hash, batch))
