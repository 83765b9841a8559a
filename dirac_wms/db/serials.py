"""The ids that a database gives out by itself, which go on past rows that were deleted."""

import re

import sqlalchemy as sa

from dirac_wms.db.database import Transaction

_SEQUENCES = sa.table("sqlite_sequence", sa.column("name"), sa.column("seq"))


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
