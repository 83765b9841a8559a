"""Reads, copies and deletes the rows that belong to a chunk of jobs."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from dirac_wms.db import tables as t
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.types import ID, INT, NAME

_SECRETS = {t.attempts.c.secret, t.pilots.c.sha256}
_STATEMENT_CHARACTERS = 250_000


class OfJobs:
    """A campaign's chunk has consecutive ids, and a range costs both sides much less than a list."""

    def __init__(
        self, statement: sa.Select[*tuple[Any, ...]] | sa.Delete | sa.Update, key: sa.Column[int]
    ) -> None:
        self._listed = statement.where(key.in_(KEYS))
        self._range = statement.where(key.between(sa.bindparam("first"), sa.bindparam("last")))

    def rows(self, tx: Transaction, ids: Sequence[int]) -> Sequence[Any]:
        return tx.rows(self._range, **span) if (span := span_of(ids)) else tx.rows_in(self._listed, ids)

    def change(self, tx: Transaction, ids: Sequence[int]) -> None:
        if span := span_of(ids):
            tx.execute(self._range, **span)
        else:
            tx.change_in(self._listed, ids)


def span_of(ids: Sequence[int]) -> dict[str, int]:
    """Empty unless they are consecutive. No id may be there twice."""
    if ids and (last := max(ids)) - (first := min(ids)) == len(ids) - 1:
        return {"first": first, "last": last}
    return {}


class Carrier:
    """Takes one table's rows from the Job DB to the Provenance DB, without their secrets."""

    def __init__(self, key: sa.Column[int]) -> None:
        self._table = key.table
        columns = (sa.literal("").label(c.name) if c in _SECRETS else c for c in key.table.c)
        self._select = OfJobs(sa.select(*columns), key)

    def read(self, tx: Transaction, ids: Sequence[int]) -> Sequence[Any]:
        return self._select.rows(tx, ids)

    def write(self, archive: Transaction, rows: Sequence[Any]) -> None:
        archive.insert_tuples(self._table, [tuple(row) for row in rows])


class LiteralCarrier(Carrier):
    """Between two MySQL databases, for a table with no binary data. The first writes each row as SQL.

    Taking the values apart and quoting them again in Python would cost as much as all of the databases' work.
    """

    def __init__(self, key: sa.Column[int]) -> None:
        self._table = key.table
        parts = [part for column in key.table.c for part in (sa.text("','"), _literal(column))]
        # A value that is too long to quote makes the row NULL, and so fails. CONCAT_WS would skip it.
        self._select = OfJobs(sa.select(sa.func.concat(*parts[1:])).select_from(key.table), key)
        names = ",".join(f"`{column.name}`" for column in key.table.c)
        self._insert = f"INSERT INTO `{key.table.name}` ({names}) VALUES "

    def write(self, archive: Transaction, rows: Sequence[Any]) -> None:
        texts, start, size = [row[0] for row in rows], 0, 0
        for end, text in enumerate(texts, 1):
            size += len(text)
            if size >= _STATEMENT_CHARACTERS or end == len(texts):
                statement = f"{self._insert}({'),('.join(texts[start:end])})"
                archive.connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
                start, size = end, 0


def _literal(column: sa.Column[Any]) -> Any:
    if column in _SECRETS:
        return sa.text("QUOTE('')")
    if column.type in (ID, INT) and not column.nullable:
        return column
    # A name is stored as bytes, and would make the whole row binary.
    return sa.func.quote(
        sa.text(f"CONVERT(`{column.name}` USING utf8mb4)") if column.type is NAME else column
    )
