import contextlib
import threading
import time
from dataclasses import fields

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from dirac_wms.core.campaigns.progress import Progress
from dirac_wms.core.errors import BadInput, Unavailable
from dirac_wms.core.states import State
from dirac_wms.db import engine, migrations, tables
from dirac_wms.db.database import Database
from dirac_wms.db.tables.all_tables import metadata
from dirac_wms.services.jobdb.jobs import Job
from tests.support.needs import free_port
from tests.support.templates import migrate

COUNT = sa.select(tables.counters.c.value).where(tables.counters.c.name == "job")


def bump(tx, name="job"):
    tx.execute(
        tables.counters.update()
        .where(tables.counters.c.name == name)
        .values(value=tables.counters.c.value + 1)
    )


@pytest.fixture
def database(database_url):
    opened = Database(database_url)
    migrations.upgrade(opened)
    yield opened
    opened.close()


def differences(database):
    return database.read(lambda tx: compare_metadata(MigrationContext.configure(tx.connection), metadata))


def test_the_migrated_schema_is_the_declared_one(database):
    assert differences(database) == []


def test_the_tables_that_are_written_as_tuples_have_their_columns_in_the_writers_order():
    assert tables.jobs.c.keys() == [field.name for field in fields(Job)]
    own = [field.name for field in fields(Progress) if field.name != "counts"]
    assert tables.progress.c.keys() == [*own, *(state.lower() for state in State)]
    # The ledger writes the first, and the Match Maker the others. It fills the rest of an attempt with NULL.
    assert " ".join(tables.history.c.keys()) == "id job_id attempt state minor_status source time"
    assert " ".join(tables.attempts.c.keys()).startswith(
        "job_id number secret pilot_id holder_id queue_id cores peek matched_at version started_at "
    )
    assert " ".join(tables.results.c.keys()) == (
        "job_id number exit_code wall_seconds cpu_seconds memory_mb ending_signal"
    )


def test_rows_are_inserted_by_name_and_what_they_leave_out_is_null(database):
    rows = [{"kind": "stdout", "size": 2, "data": b"hi"}, {"size": 7, "element": "SE", "kind": "output"}]
    database.write(lambda tx: tx.insert(tables.files, rows, sha256="abc", number=3, job_id=5))
    query = sa.select(*tables.files.c["job_id", "number", "kind", "size", "sha256", "data", "element"])
    assert sorted(database.read(lambda tx: tx.rows(query))) == [
        (5, 3, "output", 7, "abc", None, "SE"),
        (5, 3, "stdout", 2, "abc", b"hi", None),
    ]


def test_a_row_with_an_unknown_column_or_without_a_required_one_is_refused(database):
    with pytest.raises(KeyError, match="the table sites has no column raeson"):
        database.write(lambda tx: tx.insert_row(tables.sites, name="A", state="banned", raeson=""))
    with pytest.raises(sa.exc.IntegrityError, match="reason"):
        database.write(lambda tx: tx.insert(tables.sites, [{"name": "A"}, {"name": "B"}], state="banned"))


def test_the_copy_that_other_tests_start_from_is_as_good_as_migrated(database, request, tmp_path):
    def contents(tx):
        version = tx.scalar(sa.text("SELECT version_num FROM alembic_version"))
        return version, {name: set(tx.rows(sa.select(table))) for name, table in metadata.tables.items()}

    for name in ("template", "copy"):
        url = f"sqlite:///{tmp_path}/{name}.db"
        if database.engine.name == "mysql":
            url = request.getfixturevalue("mariadb").new_database()
        with contextlib.closing(Database(url)) as other:
            migrate(other)
            assert differences(other) == []
            assert other.read(contents) == database.read(contents)


def test_an_interrupted_upgrade_is_finished_by_the_next(database):
    database.write(lambda tx: tables.peeks.drop(tx.connection))
    database.write(lambda tx: tx.execute(sa.text("DELETE FROM alembic_version")))
    migrations.upgrade(database)
    assert differences(database) == []


def test_a_database_from_a_newer_release_is_refused(database):
    database.write(lambda tx: tx.execute(sa.text("UPDATE alembic_version SET version_num = 'future'")))
    with pytest.raises(BadInput, match="newer release"):
        migrations.upgrade(database)


def test_a_transaction_that_fails_leaves_nothing(database):
    def fail(tx):
        bump(tx)
        raise KeyError

    with pytest.raises(KeyError):
        database.write(fail)
    assert database.read(lambda tx: tx.scalar(COUNT)) == 0


def test_the_clock_is_the_databases_and_keeps_fractions(database):
    before = time.time()
    assert before - 0.001 <= database.read(lambda tx: tx.now) <= time.time()
    database.write(
        lambda tx: tx.insert_row(
            tables.ces, site="é", name="🙂", shape="x" * 70_000, seen_at=1_800_000_000.125
        )
    )
    assert database.read(lambda tx: tx.row(sa.select(tables.ces))) == (
        "é",
        "🙂",
        "x" * 70_000,
        1_800_000_000.125,
    )


@pytest.mark.server
def test_a_deadlock_is_retried(mariadb):
    database = Database(mariadb.new_database())
    migrations.upgrade(database)
    both_hold_one, runs = threading.Barrier(2), []

    def cross(tx, first, second):
        runs.append(first)
        bump(tx, first)
        if runs.count(first) == 1:
            both_hold_one.wait()
        bump(tx, second)

    other = threading.Thread(target=database.write, args=[lambda tx: cross(tx, "job", "history")])
    other.start()
    database.write(lambda tx: cross(tx, "history", "job"))
    other.join()
    assert (len(runs), database.read(lambda tx: tx.scalar(COUNT))) == (3, 2)


@pytest.mark.server
def test_a_crash_of_mariadb_loses_nothing_and_is_survived(mariadb):
    database = Database(mariadb.new_database())
    migrations.upgrade(database)
    database.write(bump)
    mariadb.kill()
    try:
        with pytest.raises(Unavailable):
            database.write(bump)
    finally:
        mariadb.start()
    assert database.read(lambda tx: tx.scalar(COUNT)) == 1


def test_an_unreachable_database_is_named_without_its_password():
    with pytest.raises(Unavailable, match=r"127\.0\.0\.1") as refusal:
        migrations.upgrade(Database(f"mysql://wms:hunter2@127.0.0.1:{free_port()}/jobs"))
    assert "hunter2" not in refusal.value.message


@pytest.mark.parametrize(
    "url", ["jobs.db", "postgresql://host/jobs", "sqlite://", "mysql://host", "mysql://h:x/j"]
)
def test_a_wrong_url_is_refused(url):
    with pytest.raises(BadInput, match="sqlite:///FILE"):
        Database(url)


def test_a_file_that_is_no_database_is_refused(tmp_path):
    (tmp_path / "db").write_text("notes " * 1000)
    with pytest.raises(BadInput, match="not a database"):
        migrations.upgrade(Database(f"sqlite:///{tmp_path}/db"))


@pytest.mark.parametrize(("network", "mode"), [(False, "wal"), (True, "truncate")])
def test_sqlite_commits_synchronously_and_avoids_wal_on_a_network(tmp_path, monkeypatch, network, mode):
    monkeypatch.setattr(engine, "on_network_file_system", lambda path: network)
    database = Database(f"sqlite:///{tmp_path}/db")
    migrations.upgrade(database)
    assert database.read(lambda tx: tx.scalar(sa.text("PRAGMA journal_mode"))) == mode
    assert database.write(lambda tx: tx.scalar(sa.text("PRAGMA synchronous"))) == 2


def test_the_innermost_mount_decides(tmp_path):
    mounts = tmp_path / "mounts"
    mounts.write_text(
        f"/dev/a / ext4 rw 0 0\nhost:/ {tmp_path}/my\\040home nfs4 rw 0 0\n"
        f"/dev/b {tmp_path}/my\\040home/ssd xfs rw 0 0\n"
    )
    assert engine.on_network_file_system(tmp_path / "my home/state/db", mounts)
    assert not engine.on_network_file_system(tmp_path / "my home/ssd/db", mounts)
    assert not engine.on_network_file_system(tmp_path / "my homework/db", mounts)
