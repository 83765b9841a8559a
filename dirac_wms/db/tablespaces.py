"""Keeps MariaDB from losing rows when its disk is full.

An update that splits a page takes the row out first, having checked that the table's file has two free pages.
In a file of under 64 pages the split may still choose a page past the file's end. If the file can't grow,
MariaDB 10.11 fails the statement and the row, though committed, is gone. Larger files reserve whole extents.

No statement sets a file's size, but each index takes a page and a file never shrinks. So every small table is
given as many indexes as it can have, for a moment.
"""

import sqlalchemy as sa

from dirac_wms.db.database import Transaction

_MOST_INDEXES = 64
_SAFE_BYTES = 64 * 16384
_PADDING = "dirac_wms_padding_"
_AT_RISK = sa.text("SELECT VERSION() LIKE '%MariaDB%' AND @@innodb_file_per_table")
_TABLES = sa.text(
    "SELECT table_name AS name, data_length + index_length AS size, table_comment AS comment "
    "FROM information_schema.tables WHERE table_schema = DATABASE()"
)


def enlarge(tx: Transaction, metadata: sa.MetaData, version_table: str, *, again: bool = False) -> None:
    """Once for each revision, since a migration may rebuild a table. It is safe to interrupt.

    A comment on the version's table says when it is done, so a server's usual start alters nothing.
    """
    if not tx.is_mysql or not tx.scalar(_AT_RISK):
        return
    found = {row.name: row for row in tx.rows(_TABLES)}
    done = f"Files enlarged at {tx.scalar(sa.select(sa.table(version_table, sa.column('version_num'))))}"
    if again or found[version_table].comment != done:
        for name in metadata.tables.keys() & found.keys():
            _pad(tx, metadata.tables[name], is_small=found[name].size < _SAFE_BYTES)
        _alter(tx, version_table, ["COMMENT = :done"], done=done)


def _pad(tx: Transaction, table: sa.Table, *, is_small: bool) -> None:
    indexes = [str(index["name"]) for index in sa.inspect(tx.connection).get_indexes(table.name)]
    padding = [name for name in indexes if name.startswith(_PADDING)]
    if is_small and not padding:
        key = _quoted(tx, table.primary_key.columns[0].name)
        padding = [f"{_PADDING}{n}" for n in range(_MOST_INDEXES - len(indexes) - 1)]
        _alter(tx, table.name, [f"ADD INDEX {name} ({key})" for name in padding])
    if padding:
        _alter(tx, table.name, [f"DROP INDEX {_quoted(tx, name)}" for name in padding])


def _alter(tx: Transaction, table: str, changes: list[str], **values: str) -> None:
    tx.execute(sa.text(f"ALTER TABLE {_quoted(tx, table)} {', '.join(changes)}"), **values)


def _quoted(tx: Transaction, name: str) -> str:
    return tx.connection.dialect.identifier_preparer.quote_identifier(name)
