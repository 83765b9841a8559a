"""Backups, restores, upgrades and copies, in process."""

import itertools
import json
import shutil
import threading
import time
from pathlib import Path

import pytest
import sqlalchemy as sa

from dirac_wms.cli.main import main
from dirac_wms.core.errors import BadInput, Conflict, NotAuthenticated, NotFound, Unavailable
from dirac_wms.core.identity import Role
from dirac_wms.db import tables
from dirac_wms.db.backup import copying, snapshots
from dirac_wms.db.backup.kinds import JOB_DB, KINDS, PROVENANCE_DB
from dirac_wms.db.database import Database
from dirac_wms.db.engine import file_url, parse_url
from dirac_wms.db.provenance.database import pair_with
from dirac_wms.server.databases import adopt
from dirac_wms.server.state import claim_folder
from dirac_wms.server.stores import open_provenance_db
from dirac_wms.server.upkeep import moving
from dirac_wms.server.upkeep.backup import back_up, backups_in
from dirac_wms.server.upkeep.installation import Installation
from dirac_wms.server.upkeep.restore import restore
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.access import UserState
from tests.support.services import BOB, OPERATOR, TRUE, World, select


def installation(folder, url="", **settings):
    folder.mkdir(exist_ok=True)
    usual = {"database_url": url, "lease_seconds": 0.5, "retry_backoff_seconds": 0}
    return Installation(folder, ServerSettings(**usual, **settings))


def world_of(server):
    return World(
        server.urls[JOB_DB],
        server.state,
        provenance_url=server.urls[PROVENANCE_DB],
        storage_elements=server.settings.storage_elements,
    )


def resume(world, *owners):
    status = world.wms.resumption.resume(OPERATOR, owners)
    world.settle()
    return status


def another_database(request, like, name="other.db"):
    if like.startswith("sqlite"):
        return file_url(request.getfixturevalue("tmp_path") / name)
    return request.getfixturevalue("mariadb").new_database()


def contents(url, kind):
    def read(tx):
        return {
            table.name: set(map(tuple, tx.rows(sa.select(table)))) for table in kind.metadata.sorted_tables
        }

    return Database(url).read(read)


@pytest.fixture
def lite(tmp_path):
    """A server on SQLite with one job and one sandbox."""
    server = installation(tmp_path / "lite")
    world = world_of(server)
    world.submit()
    world.sandbox(b"input")
    return server


def test_a_restore_voids_leases_and_gives_out_no_id_again(database_url, tmp_path, request):
    old = installation(tmp_path / "old", database_url)
    world = world_of(old)
    world.wms.tokens.create("root", Role.OPERATOR, "users")
    done, running, queued = (world.submit(TRUE + "ShallowRetryCount = 0;") for _ in range(3))
    pilot = world.pilot(cores=3)
    pilot.take()
    pilot.end(done)
    pilot.start(running)
    sha256 = world.sandbox(b"input")
    back_up(old, tmp_path / "backups")
    later_job, later_pilot = world.submit(TRUE + "Parameters = 1000000;", settle=False), world.pilot()
    later_token = world.wms.tokens.create("late", Role.USER, "users")

    new = installation(tmp_path / "new", another_database(request, database_url))
    report = restore(new, tmp_path / "backups")
    world = pilot.world = world_of(new)
    assert report["Requeued"] == 2
    assert world.wms.store.open(sha256).read() == b"input"
    with pytest.raises(NotAuthenticated, match="has ended"):
        pilot.end(running)
    with pytest.raises(NotAuthenticated):
        world.wms.tokens.authenticate(later_token)
    assert world.submit() == report["NextJobID"] > later_job + 1_000_000
    fresh = world.pilot(cores=3)
    world.wms.tokens.create("new", Role.USER, "users")
    assert fresh.id > later_pilot.id
    assert world.wms.tokens.records()[-1]["TokenID"] > 2
    assert fresh.run_all() == [report["NextJobID"]]
    resume(world)
    assert sorted(fresh.run_all()) == [running, queued]
    assert [world.status(job)["Attempts"] for job in (done, running, queued)] == [1, 2, 2]
    assert [entry["Action"] for entry in world.wms.audit.records()] == ["db restore"]
    world.check_books()


def test_a_restore_into_the_same_folder_collects_later_sandboxes_and_keeps_tokens_revoked(lite, tmp_path):
    world = world_of(lite)
    world.now = time.time()
    held = world.sandbox(b"held")
    world.submit(TRUE + 'InputSandbox = "in";', inputs={"in": held})
    made = [world.wms.tokens.create(name, Role.USER, "users") for name in ("early", "late", "valid")]
    first = Path(back_up(lite, tmp_path / "backups")["Backup"])
    stray = world.sandbox(b"later")
    world.wms.tokens.revoke(1)
    back_up(lite, tmp_path / "backups")
    world.wms.tokens.shared_folder = lite.state
    world.wms.tokens.revoke(2)

    same = installation(lite.state, file_url(tmp_path / "j.db"), provenance_url=file_url(tmp_path / "p.db"))
    assert restore(same, first)["RevokedTokens"] == 2
    world = World(same.urls[JOB_DB], same.state, provenance_url=same.urls[PROVENANCE_DB])
    assert set(world.wms.tokens.refusals(made)) == set(made[:2])
    world.now = time.time()
    resume(world)
    for days, is_kept in ((6, True), (8, False)):
        world.now = time.time() + days * 24 * 3600
        world.settle()
        assert (world.wms.store.has(stray), world.wms.store.has(held)) == (is_kept, True)
    (backups_in(first.parent)[-1] / "jobs.db").write_text("rot" * 1000)
    assert restore(installation(tmp_path / "elsewhere"), first)["RevokedTokens"] == 1


def test_the_two_snapshots_are_of_one_instant(database_url, request, monkeypatch):
    """A writer stands in for jobs that end and are then archived: the archive may lag, but never lead."""
    job_db, archive = Database(database_url), Database(another_database(request, database_url))
    JOB_DB.upgrade(job_db)
    PROVENANCE_DB.upgrade(archive)
    step = tables.counters.update().values(value=tables.counters.c.value + 1)
    highest = sa.select(sa.func.max(tables.counters.c.value))
    writer = threading.Thread(
        target=lambda: [db.write(lambda tx: tx.execute(step)) for db in (job_db, archive)]
    )

    def begin(tx, real=snapshots._begin):
        real(tx)
        if not writer.ident:
            writer.start()
            writer.join(0.3)

    monkeypatch.setattr(snapshots, "_begin", begin)
    with snapshots.snapshots(job_db, archive) as pair:
        writer.join()
        assert [tx.scalar(highest) for tx in pair] == [0, 0]
    assert [db.read(lambda tx: tx.scalar(highest)) for db in (job_db, archive)] == [1, 1]


def test_old_backups_go_and_sandboxes_are_stored_once(lite, tmp_path):
    folder = tmp_path / "backups"
    (folder / "notes").mkdir(parents=True)
    (rotten := lite.sandboxes / "00" / ("0" * 64)).parent.mkdir()
    rotten.write_text("not what its name says")
    reports = [back_up(lite, folder, keep=2) for _ in range(3)]
    assert reports[-1]["Removed"] == [reports[0]["Backup"]]
    assert reports[-1]["Damaged"] == [rotten.name]
    assert backups_in(folder) == [Path(report["Backup"]) for report in reports[1:]]
    assert [path.stat().st_nlink for path in folder.glob("*/sandboxes/*/*")] == [2, 2]
    assert (folder / "notes").exists()
    assert {path.stat().st_mode & 0o77 for path in backups_in(folder)} == {0}


def test_a_restore_refuses_what_would_lose_something(lite, tmp_path):
    backup, new = Path(back_up(lite, tmp_path / "backups")["Backup"]), installation(tmp_path / "new")
    with pytest.raises(NotFound, match="there is no Job DB"):
        back_up(new, tmp_path / "backups")
    with pytest.raises(Conflict, match="is not empty"):
        restore(lite, backup)
    with claim_folder(new.state), pytest.raises(Conflict, match="another server"):
        restore(new, backup)
    with pytest.raises(NotFound, match="is not a backup"):
        restore(new, tmp_path)
    with pytest.raises(BadInput, match="must be above 1"):
        restore(new, backup, next_job_id=1)
    next(backup.glob("sandboxes/*/*")).write_text("rot")
    report = restore(new, backup, next_job_id=50)
    assert (report["LostSandboxes"], world_of(new).submit()) == (1, 50)
    with (backup / "jobs.db").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(BadInput, match=r"jobs\.db is damaged"):
        restore(installation(tmp_path / "third"), backup)


def fill_first_revision(url, folder):
    """One job that is ready, as the first release stored it."""
    database = Database(url)
    JOB_DB.create(database, "14")
    source = world_of(installation(folder / "source"))
    job = source.submit(settle=False)

    def fill(tx):
        old, counters = sa.inspect(tx.connection), [row.name for row in tx.rows(sa.select(tables.counters))]
        for table in (tables.jobs, tables.history, tables.descriptions, tables.counters):
            names = [column["name"] for column in old.get_columns(table.name)]
            tx.execute(table.delete())
            tx.each(table.insert(), [{n: row._mapping[n] for n in names} for row in source.rows(table)])
        tx.execute(tables.counters.delete().where(tables.counters.c.name.not_in(counters)))

    database.write(fill)
    return job


def test_a_database_of_the_first_revision_is_backed_up_and_upgraded(database_url, tmp_path):
    job = fill_first_revision(database_url, tmp_path)
    server, restored = installation(tmp_path / "state", database_url), installation(tmp_path / "restored")
    back_up(server, tmp_path / "backups")
    first, _ = moving.upgrade(server)
    assert first["From"] == "14" != first["To"]
    assert [done["From"] == done["To"] for done in moving.upgrade(server)] == [True, True]
    restore(restored, tmp_path / "backups")
    for world in map(world_of, (server, restored)):
        world.now += 1
        resume(world)
        assert world.pilot().run_all() == [job]
        world.check_books()


def awkward_row(table, number):
    """Values that a careless copy would change, in a row for any table."""
    samples = {
        int: 2**31 - 9 + number,
        float: 1_800_000_000.123456,
        bool: True,
        bytes: bytes(range(256)) * 300,
    }
    kinds = {column.name: column.type.python_type for column in table.c}
    return {name: samples.get(kind, ["René 😀 ", "rené 😀 '%s\\"][number]) for name, kind in kinds.items()}


@pytest.mark.server
def test_a_copy_to_mysql_holds_every_table_and_leases_carry_on(mariadb, tmp_path):
    server = installation(tmp_path / "state")
    world = world_of(server)
    job = world.submit(TRUE + "Parameters = 3;")
    pilot = world.pilot()
    (running,) = pilot.take()
    forgotten = world.pilot()
    world.database.write(
        lambda tx: tx.execute(tables.pilots.delete().where(tables.pilots.c.id == forgotten.id))
    )
    urls = {kind: mariadb.new_database() for kind in KINDS}
    moving.copy(server, urls)
    world = pilot.world = World(urls[JOB_DB], server.state)
    pilot.end(running)
    assert len(pilot.run_all()) == 2
    assert (world.state(job), world.status(running)["Attempts"]) == ("Outputready", 1)
    assert world.pilot().id > forgotten.id
    server = installation(tmp_path / "second")
    world_of(server).archive.read(lambda tx: None)
    with pytest.raises(Conflict, match="is not empty") as refusal:
        moving.copy(server, urls)
    assert "wms:***@" in refusal.value.message

    adopt(Database(server.urls[JOB_DB]), server.state, server.state)
    pair_with(*map(Database, reversed(server.urls.values())))
    for kind, number in itertools.product(KINDS, (0, 1)):
        for table in kind.metadata.sorted_tables:
            insert = table.insert().values(awkward_row(table, number)).prefix_with("OR IGNORE")
            Database(server.urls[kind]).write(lambda tx: tx.execute(insert))  # noqa: B023
    urls = installation(server.state, mariadb.new_database()).urls
    originals = {kind: contents(server.urls[kind], kind) for kind in KINDS}
    moving.copy(server, urls)
    for kind in KINDS:
        copied = contents(urls[kind], kind)
        copied["installation"] = {row for row in copied["installation"] if row[0] != "generation"}
        assert copied == originals[kind]
        assert all(copied.values())


def test_a_copy_that_went_wrong_starts_no_server_and_can_be_repeated(lite, tmp_path, monkeypatch):
    target = installation(tmp_path / "target")
    with claim_folder(lite.state), pytest.raises(Conflict, match="another server"):
        moving.copy(lite, target.urls)

    def garble(tx, statement, rows):
        tx.connection.execute(statement, [row | {"owner": "x"} if "kind" in row else row for row in rows])

    with monkeypatch.context() as patch:
        patch.setattr(copying.Transaction, "each", garble)
        with pytest.raises(Conflict, match=r"table jobs in .* differs"):
            moving.copy(lite, target.urls)
    with pytest.raises(BadInput, match="unfinished-copy"):
        world_of(target)
    moving.copy(lite, target.urls)
    assert world_of(target).status(1)["Owner"] == "ana"


def test_a_copy_notices_a_server_with_another_state_folder(lite, tmp_path, monkeypatch):
    world = world_of(lite)
    world.now += 1
    monkeypatch.setattr(moving.time, "sleep", lambda seconds: world.wms.lease_keeper.run_once())
    elsewhere = installation(tmp_path / "elsewhere", lite.urls[JOB_DB])
    with pytest.raises(Conflict, match="a server is using"):
        moving.copy(elsewhere, installation(tmp_path / "target").urls)


@pytest.mark.server
@pytest.mark.parametrize("form", ["wms:hunter2@{}/x", "wms:a@hunter2@{}/x", "wms@{}/x?password=hunter2"])
def test_no_message_shows_a_password(mariadb, lite, form):
    url = "mysql://" + form.format(f"127.0.0.1:{mariadb.port}")
    with pytest.raises((BadInput, Unavailable)) as refusal:
        assert "hunter2" not in str(parse_url(url))
        moving.copy(lite, {JOB_DB: url})
    assert "hunter2" not in refusal.value.message


def test_the_commands_say_what_they_did(lite, tmp_path, capsys):
    def db(*words, state=lite.state, code=0):
        assert main(["db", *map(str, words), "--state", str(state)]) == code
        return capsys.readouterr()

    assert "Provenance DB: at revision" in db("upgrade").out
    backup = db("backup", tmp_path / "backups")
    assert "the credential key" in backup.err
    restored = db("restore", backup.out.strip(), "--next-job-id", 9, state=tmp_path / "new")
    assert "The next job id is 9" in restored.out
    assert "revoked after" in restored.out
    assert "held until `dirac-wms db resume`: 1 of ana" in restored.out
    assert "there is no target" in db("copy", code=2).err
    (config := tmp_path / "new.yaml").write_text(f"provenance_url: {file_url(tmp_path / 'p.db')}\r\n")
    copied = db("copy", "--to", file_url(tmp_path / "j.db"), "--to-config", config, "--json")
    assert list(json.loads(copied.out)["Rows"]) == ["Job DB", "Provenance DB"]
    assert "there is no state folder" in db("upgrade", state=tmp_path / "typo", code=2).err


def test_a_restore_charges_nobody_for_the_time_since_the_backup(tmp_path):
    old, new = installation(tmp_path / "old"), installation(tmp_path / "new")
    world = world_of(old)
    world.now = 1_700_000_000.0
    job, pilot = world.submit(), world.pilot(cores=2)
    pilot.take()
    pilot.start(job)
    world.now += 20
    world.database.write(
        lambda tx: tx.execute(tables.counters.update().where(tables.counters.c.name == "alive"), value=0)
    )
    world.submit(settle=False)
    back_up(old, tmp_path / "backups")
    restore(new, tmp_path / "backups")
    total = world_of(new).wms.accounting.report(OPERATOR, since="2020")["Total"]
    assert (total["CoreSeconds"], total["IdleCoreSeconds"]) == (20, 20)


def test_a_provenance_db_that_lacks_archived_jobs_is_neither_used_nor_backed_up(lite, tmp_path):
    world = world_of(lite)
    world.wms.job_monitor.delete(select(*world.pilot().run_all()))
    assert open_provenance_db(lite.urls[PROVENANCE_DB], world.database).read(lambda tx: True)
    empty = file_url(tmp_path / "empty.db")
    with pytest.raises(Unavailable, match="has 0 of 1 batches"):
        open_provenance_db(empty, world.database).read(lambda tx: True)
    with pytest.raises(Unavailable, match="has 0 of 1 batches"):
        back_up(installation(lite.state, provenance_url=empty), tmp_path / "backups")
    back_up(installation(lite.state, provenance_url=empty, ignore_lost_archive=True), tmp_path / "backups")


def test_resuming_runs_no_job_of_somebody_who_was_shut_out_after_the_backup(tmp_path):
    old, new = installation(tmp_path / "old"), installation(tmp_path / "new")
    world = world_of(old)
    world.wms.tokens.shared_folder = old.state
    anas, bobs = world.submit(), world.submit(caller=BOB)
    back_up(old, tmp_path / "backups")
    world.wms.users.set_state(OPERATOR, "ana", UserState.REMOVED)
    world.wms.users.set_state(OPERATOR, "bob", UserState.SUSPENDED)
    shutil.rmtree(old.state)

    restore(new, tmp_path / "backups")
    world = world_of(new)
    resume(world)
    pilot = world.pilot()
    assert (pilot.run_all(), world.state(anas)) == ([], "Killed")
    world.wms.users.set_state(OPERATOR, "bob", UserState.ACTIVE)
    world.settle()
    assert pilot.run_all() == [bobs]
