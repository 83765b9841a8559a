"""Migrated databases at a fraction of the cost: a process migrates the first, and copies it for the rest."""

import sqlite3
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from dirac_wms.db import migrations

_templates = {}


def migrate(database):
    """Does what `migrations.upgrade` does."""
    is_sqlite = database.url.get_backend_name() == "sqlite"
    is_new, save, load = _SQLITE if is_sqlite else _MYSQL
    server = database.url.port
    if not is_new(database):
        migrations.upgrade(database)
    elif server in _templates:
        load(database, _templates[server])
    else:
        migrations.upgrade(database)
        _templates[server] = save(database)


def _is_new_file(database):
    return not Path(database.url.database).exists()


def _save_file(database):
    copy = sqlite3.connect(":memory:", check_same_thread=False)
    with closing(sqlite3.connect(database.url.database)) as source:
        source.backup(copy)
    return copy


def _load_file(database, copy):
    with closing(sqlite3.connect(database.url.database)) as target:
        target.execute("PRAGMA synchronous = OFF")
        copy.backup(target)


def _is_new_on_server(database):
    """Where each table has a file, the upgrade does more to it than a copy would."""
    has_files = sa.text("SELECT @@innodb_file_per_table")
    return database.read(lambda tx: not tx.scalar(has_files) and not _table_names(tx))


def _table_names(tx):
    return tx.connection.exec_driver_sql("SHOW TABLES").scalars().all()


def _save_tables(database):
    def dump(tx):
        run, statements = tx.connection.exec_driver_sql, []
        for name in _table_names(tx):
            statements.append((run(f"SHOW CREATE TABLE `{name}`").one()[1], ()))
            for row in run(f"SELECT * FROM `{name}`").all():
                statements.append((f"INSERT INTO `{name}` VALUES %s", (tuple(row),)))
        return statements

    return database.read(dump)


def _load_tables(database, statements):
    database.write(lambda tx: [tx.connection.exec_driver_sql(*statement) for statement in statements])


_SQLITE = _is_new_file, _save_file, _load_file
_MYSQL = _is_new_on_server, _save_tables, _load_tables
