"""A real MariaDB with its default of a file for each table, on a small disk that the tests fill."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
import sqlalchemy as sa

from dirac_wms.core.errors import Unavailable
from dirac_wms.db.backup.kinds import JOB_DB, KINDS
from dirac_wms.db.database import Database
from dirac_wms.db.engine import url_beside
from dirac_wms.db.tablespaces import enlarge
from dirac_wms.services.servers.table_mender import mend_tables
from tests.support.mariadb import MariaDB
from tests.support.needs import missing
from tests.support.services import World

pytestmark = [pytest.mark.server, pytest.mark.xdist_group("small-disk")]

ROWS = 2000


@pytest.fixture(scope="module")
def disk():
    if os.geteuid() != 0:
        missing("a small disk", "mounting one needs root")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=700m", "small", folder], check=True)
        yield Path(folder)
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(scope="module")
def server(disk):
    server = MariaDB(disk)
    yield server
    server.remove()


@pytest.fixture
def database(server):
    database = Database(server.new_database())
    yield database
    run(database, f"DROP DATABASE {database.url.database}")
    database.close()


def run(database, *statements):
    database.write(lambda tx: [tx.execute(sa.text(statement)) for statement in statements])


def small_files(disk, database):
    files = list(disk.glob(f"*/data/{database.url.database}/*.ibd"))
    assert files
    return {file.stem for file in files if file.stat().st_size < 2**20}


def indexes(database, table):
    return database.read(lambda tx: {index["name"] for index in sa.inspect(tx.connection).get_indexes(table)})


@contextlib.contextmanager
def full(disk):
    with (disk / "ballast").open("wb", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(2**16))
    try:
        yield
    finally:
        (disk / "ballast").unlink()


def test_rows_that_grow_on_a_full_disk_survive(disk, database):
    """Without `enlarge`, MariaDB 10.11.19 loses the row of each update that fails."""
    metadata = sa.MetaData()
    columns = sa.Column("id", sa.Integer, primary_key=True), sa.Column("text", sa.String(1000))
    table = sa.Table("things", metadata, *columns)
    database.write(lambda tx: (table.create(tx.connection), enlarge(tx, metadata)))
    run(database, f"INSERT INTO things SELECT seq, REPEAT('a', 100) FROM seq_1_to_{ROWS}")
    # Purging these frees pages early in the file, as archiving does.
    run(database, f"DELETE FROM things WHERE id <= {ROWS // 2}")
    run(database, "SET GLOBAL innodb_max_purge_lag_wait = 0")

    refused = 0
    with full(disk):
        for row in range(ROWS, ROWS // 2, -1):
            try:
                run(database, f"UPDATE things SET text = REPEAT('b', 900) WHERE id = {row}")
            except Unavailable:
                refused += 1
    assert refused
    assert len(database.read(lambda tx: tx.rows(sa.select(table)))) == ROWS // 2


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.title)
def test_an_upgrade_leaves_no_table_in_a_small_file(disk, database, kind):
    kind.upgrade(database)
    assert small_files(disk, database) == {kind.version_table}


def test_it_goes_on_after_an_interruption_and_a_usual_start_alters_nothing(disk, database):
    JOB_DB.upgrade(database)
    declared = indexes(database, "jobs")
    run(database, "OPTIMIZE TABLE attempts", "ALTER TABLE jobs ADD INDEX dirac_wms_padding_0 (id)")
    assert "attempts" in small_files(disk, database)
    JOB_DB.upgrade(database)
    assert small_files(disk, database) == {"alembic_version"}
    assert indexes(database, "jobs") == declared

    statements = []
    sa.event.listen(database.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    JOB_DB.upgrade(database)
    assert statements and not [text for text in statements if "ALTER" in text]


def test_a_running_server_mends_both_databases_but_waits_for_nobody(disk, database, tmp_path):
    url, versions = database.url.render_as_string(hide_password=False), {kind.version_table for kind in KINDS}
    world = World(url, tmp_path, provenance_url=url_beside(url))
    world.settle()
    assert small_files(disk, database) == versions
    run(database, "OPTIMIZE TABLE sites", "OPTIMIZE TABLE provenance_jobs")
    with database.engine.connect() as reader:
        reader.exec_driver_sql("SELECT * FROM sites").all()
        mend_tables(world.database, world.archive)
        assert small_files(disk, database) == {"sites", *versions}
    world.settle()
    assert small_files(disk, database) == versions
