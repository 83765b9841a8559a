"""Gives many rows each its own values. MySQL's drivers would make a round trip for every row."""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from dirac_wms.db.database import FORCE_PRIMARY, Transaction, chunks

# MySQL goes through a CASE from its top for every row.
_ROWS_A_STATEMENT = 128


def update_each(
    tx: Transaction,
    table: sa.Table,
    names: Sequence[str],
    values: Mapping[int, Sequence[Any]],
    state: str = "",
) -> int:
    """Sets the columns `names` to short, plain values, by key. Returns the number of rows that matched.

    With a `state`, only the rows that are in it do.
    """
    if not values:
        return 0
    (key_name,) = table.primary_key.columns.keys()
    guard = (state,) if state else ()
    if not tx.is_mysql:
        settings = ", ".join(f"`{name}` = ?" for name in names)
        text = f"UPDATE {table.name} SET {settings} WHERE {key_name} = ?{' AND state = ?' * len(guard)}"
        rows = [(*row, key, *guard) for key, row in values.items()]
        return tx.connection.exec_driver_sql(text, rows).rowcount
    matched = 0
    for ids in chunks(list(values), _ROWS_A_STATEMENT):
        settings, given = _cases(key_name, names, ids, [values[key] for key in ids])
        which = f"{key_name} IN ({','.join(f'{key:d}' for key in ids)}){' AND state = %s' * len(guard)}"
        text = f"UPDATE {table.name} {FORCE_PRIMARY} SET {settings} WHERE {which}"
        matched += tx.connection.exec_driver_sql(text, (*given, *guard)).rowcount
    return matched


def _cases(
    key_name: str, names: Sequence[str], ids: Sequence[int], rows: list[Sequence[Any]]
) -> tuple[str, list[Any]]:
    """The text after SET, and its parameters."""
    by_id = f"CASE {key_name} {' '.join(f'WHEN {key:d} THEN %s' for key in ids)} END"
    settings, given = [], list[Any]()
    for name, column in zip(names, zip(*rows, strict=True), strict=True):
        is_uniform = len(set(column)) == 1
        settings.append(f"`{name}` = {'%s' if is_uniform else by_id}")
        given += column[:1] if is_uniform else column
    return ", ".join(settings), given
