"""Keeps MariaDB from losing rows when its disk is full.

An update that splits a page takes the row out first, having checked that the table's file has two free pages.
In a file of under 64 pages the split may still choose a page past the file's end. If the file can't grow,
MariaDB 10.11 fails the statement and the row, though committed, is gone. Larger files reserve whole extents.

No statement sets a file's size, but each index takes a page and a file never shrinks. So every small table is
given as many indexes as it can have, for a moment.

Only the right PROCESS shows a file's size. But a file becomes small again only when its table is made anew,
as by OPTIMIZE TABLE, a migration or an SQL dump, and that changes the table's creation time. So the table's
comment notes the creation time that it had when it was enlarged.
"""

import logging
import time

import sqlalchemy as sa

from dirac_wms.db.database import Transaction
from dirac_wms.db.provenance.prefix import prefix_of

log = logging.getLogger(__name__)

_MOST_INDEXES = 64
_SAFE_BYTES = 64 * 16384
_PADDING = "dirac_wms_padding_"
_ENLARGED = "Enlarged at "
_LOCK_WAIT_TIMEOUT = 1205
_HAS_THE_FAULT = sa.text("SELECT VERSION() LIKE '%MariaDB%' AND @@innodb_file_per_table")
_DOUBTED = sa.text(
    "SELECT table_name AS name, data_length + index_length AS size FROM information_schema.tables "
    "WHERE table_schema = DATABASE() AND table_name IN :names "
    f"AND table_comment != CONCAT('{_ENLARGED}', FLOOR(UNIX_TIMESTAMP(create_time)))"
).bindparams(sa.bindparam("names", expanding=True))
_SECOND = sa.text("SELECT UNIX_TIMESTAMP()")


def at_risk(tx: Transaction, metadata: sa.MetaData) -> dict[str, int]:
    """By name, the size of each table that has been made since it was last seen to."""
    if not tx.is_mysql or not tx.scalar(_HAS_THE_FAULT):
        return {}
    prefix = prefix_of(tx.connection)
    rows = tx.rows(_DOUBTED, names=[prefix + name for name in metadata.tables])
    return {row.name.removeprefix(prefix): row.size for row in rows}


def enlarge(tx: Transaction, metadata: sa.MetaData) -> None:
    """It is safe to interrupt, and a server's usual start alters nothing."""
    doubted = at_risk(tx, metadata)
    for name, size in doubted.items():
        try:
            _pad(tx, metadata.tables[name], is_small=size < _SAFE_BYTES)
            _note(tx, metadata.tables[name])
        except sa.exc.OperationalError as error:
            if not error.orig or error.orig.args[0] != _LOCK_WAIT_TIMEOUT:
                raise
            log.info("the table %s is in use, so its file is enlarged later", name)
    if doubted:
        # Creation times are whole seconds, so a table that was rebuilt within this one would pass.
        time.sleep(1 - time.time() % 1)


def _pad(tx: Transaction, table: sa.Table, *, is_small: bool) -> None:
    indexes = [str(index["name"]) for index in sa.inspect(tx.connection).get_indexes(table.name)]
    padding = [name for name in indexes if name.startswith(_PADDING)]
    if padding:
        _alter(tx, table.name, [f"DROP INDEX {_quoted(tx, name)}" for name in padding])
    if is_small:
        key = _quoted(tx, table.primary_key.columns[0].name)
        padding = [f"{_PADDING}{n}" for n in range(_MOST_INDEXES - len(indexes) + len(padding) - 1)]
        _alter(tx, table.name, [f"ADD INDEX {name} ({key})" for name in padding])
        _alter(tx, table.name, [f"DROP INDEX {name}" for name in padding])


def _note(tx: Transaction, table: sa.Table) -> None:
    """Setting the comment sets the creation time too. If the second ends meanwhile, the two differ."""
    noted = None
    for _ in range(3):
        if (second := tx.scalar(_SECOND)) == noted:
            return
        _alter(tx, table.name, ["COMMENT = :comment"], comment=f"{_ENLARGED}{second}")
        noted = second


def _alter(tx: Transaction, table: str, changes: list[str], **values: str) -> None:
    # While it waits for a long transaction to end, every other statement on the table waits behind it.
    tx.execute(sa.text(f"ALTER TABLE {_quoted(tx, table)} WAIT 1 {', '.join(changes)}"), **values)


def _quoted(tx: Transaction, name: str) -> str:
    return tx.connection.dialect.identifier_preparer.quote_identifier(name)
