"""A state folder knows its databases, and the archive lies beside the Job DB."""

import pytest
import sqlalchemy as sa

from dirac_wms.cli.main import main as command
from dirac_wms.core.errors import BadInput, Conflict, Unavailable
from dirac_wms.core.identity import Role
from dirac_wms.db import migrations, tables
from dirac_wms.db.backup import copying
from dirac_wms.db.backup.kinds import JOB_DB, PROVENANCE_DB
from dirac_wms.db.backup.snapshots import snapshots
from dirac_wms.db.database import Database
from dirac_wms.db.engine import file_url
from dirac_wms.db.provenance.prefix import add_prefix
from dirac_wms.server import main
from dirac_wms.server.upkeep import moving
from dirac_wms.server.upkeep.backup import back_up
from dirac_wms.server.upkeep.restore import restore
from tests.db.test_upkeep import another_database, installation, world_of
from tests.support.mariadb import MariaDB, memory_folder
from tests.support.services import World, select


@pytest.fixture
def start(monkeypatch):
    """Goes through a whole start in this process, short of serving."""
    monkeypatch.setattr(main, "_run", lambda *_: None)
    monkeypatch.setattr(main, "_tune_process", lambda: None)
    return lambda state, url=None, *settings: main.serve(state, "127.0.0.1:0", url, None, settings)


def archive_a_job(world):
    job = world.submit()
    world.pilot().run_all()
    world.wms.job_monitor.delete(select(job))
    return job


def test_the_source_of_a_copy_is_refused_by_everything(start, database_url, tmp_path, capsys):
    state = tmp_path / "state"
    start(state)
    job = archive_a_job(world_of(installation(state)))
    assert command(["db", "copy", "--state", str(state), "--to", database_url]) == 0
    moved = f"`db copy` moved its data to {Database(database_url).url}"
    for folder, url in ((state, None), (tmp_path / "other", file_url(state / "jobs.db"))):
        with pytest.raises(Conflict) as refusal:
            start(folder, url)
        assert moved in refusal.value.message
    for words in (["backup", f"{tmp_path}/b"], ["upgrade"], ["copy", "--to", f"sqlite:///{tmp_path}/x.db"]):
        capsys.readouterr()
        assert command(["db", *words, "--state", str(state)]) == 2
        assert moved in capsys.readouterr().err
    with pytest.raises(Conflict, match=r"Provenance DB .* is stale"):
        start(state, database_url, f"provenance_url={file_url(state / 'provenance.db')}")
    start(state, database_url)
    assert world_of(installation(state, database_url)).status(job)["Archived"]


def test_an_archive_that_was_copied_alone_is_refused_at_the_start(start, tmp_path):
    start(state := tmp_path / "state")
    moving.copy(installation(state), {PROVENANCE_DB: file_url(tmp_path / "p.db")})
    with pytest.raises(Conflict, match=r"moved to .*/p\.db"):
        start(state)
    start(state, None, f"provenance_url={file_url(tmp_path / 'p.db')}")


def test_an_empty_or_foreign_database_is_refused_and_left_as_it_was(start, database_url, tmp_path, request):
    mine, theirs, empty = database_url, *(another_database(request, database_url, name) for name in "ab")
    start(state := tmp_path / "state", mine, shared := f"shared_folder={tmp_path}/shared")
    start(tmp_path / "theirs", theirs)
    for url, what in ((empty, "is empty"), (None, "is empty"), (theirs, "is of another installation")):
        with pytest.raises(Conflict, match=f"{what}, and {state} belongs to .* database_url"):
            start(state, url, shared)
    with pytest.raises(Conflict, match="shared belongs to"):
        start(tmp_path / "second", empty, shared)
    assert Database(empty).read(JOB_DB.revision) == ""
    their_archive = installation(tmp_path / "theirs", theirs).urls[PROVENANCE_DB]
    with pytest.raises(Conflict, match="belongs to another installation"):
        start(state, mine, shared, f"provenance_url={their_archive}")
    start(tmp_path / "second", mine, shared)
    start(state, mine, shared)


def test_a_database_that_has_been_lost_is_not_begun_afresh(start, tmp_path):
    start(tmp_path)
    (tmp_path / "jobs.db").unlink()
    with pytest.raises(Conflict, match=r"is empty, though .* has served from it"):
        start(tmp_path)


def test_a_folder_of_an_older_release_takes_only_the_database_that_knows_its_operator(start, tmp_path):
    state, other = installation(tmp_path / "state"), installation(tmp_path / "other")
    world_of(other)
    (state.state / "operator.token").write_text(
        world_of(state).wms.tokens.create("me", Role.OPERATOR, "users")
    )
    (state.state / "operator.login").touch()
    for url in (other.urls[JOB_DB], file_url(tmp_path / "empty.db")):
        with pytest.raises(Conflict, match="doesn't know the operator"):
            start(state.state, url)
    start(state.state)


def test_the_database_that_a_restore_has_replaced_is_refused(start, tmp_path):
    old, new = (
        installation(tmp_path / "state"),
        installation(tmp_path / "state", file_url(tmp_path / "new.db")),
    )
    start(old.state)
    back_up(old, tmp_path / "backups")
    restore(new, tmp_path / "backups")
    with pytest.raises(Conflict, match=r"a restore in .*/new\.db has taken its place"):
        back_up(old, tmp_path / "backups")
    start(old.state)  # which reads the restored settings
    (old.state / "installation.json").unlink()
    start(old.state, old.urls[JOB_DB])


def test_two_installations_share_neither_a_folder_nor_backups(start, tmp_path):
    one, other = installation(tmp_path / "one"), installation(tmp_path / "other")
    for server in (one, other):
        start(server.state)
    back_up(one, tmp_path / "backups")
    with pytest.raises(Conflict, match="backups of another installation"):
        back_up(other, tmp_path / "backups", keep=1)
    url = file_url(tmp_path / "new.db")
    for folder, is_trial in ((other.state, False), (one.state, True)):
        with pytest.raises(Conflict, match="restore into a new folder"):
            restore(installation(folder, url), tmp_path / "backups", is_trial=is_trial)


def test_an_archive_in_the_state_folder_moves_beside_the_job_db(start, database_url, tmp_path, monkeypatch):
    server = installation(tmp_path / "state", database_url)
    job = archive_a_job(World(database_url, server.state))
    assert back_up(server, tmp_path / "backups")
    with monkeypatch.context() as crash:
        crash.setattr(copying.Transaction, "each", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            start(server.state, database_url)
    start(server.state, database_url)
    for file in server.state.glob("provenance.db*"):
        file.unlink()
    start(server.state, database_url)
    restore(restored := installation(tmp_path / "restored"), tmp_path / "backups")
    assert [world_of(each).status(job)["Archived"] for each in (server, restored)] == [True, True]


@pytest.mark.server
def test_the_archive_needs_no_right_beyond_the_job_dbs_database(start, mariadb, tmp_path):
    account = "narrow@'127.0.0.1'"
    mariadb._run("CREATE DATABASE jobs", f"CREATE USER {account}", f"GRANT ALL ON jobs.* TO {account}")
    server = installation(tmp_path / "state", f"mysql://narrow@127.0.0.1:{mariadb.port}/jobs")
    start(server.state, server.settings.database_url)
    world = world_of(server)
    archived, waiting = archive_a_job(world), world.submit()
    assert not list(server.state.glob("*.db"))
    assert [row.id for row in world.rows(tables.jobs)] == [waiting]
    assert [
        row.id for row in world.database.read(lambda tx: tx.rows(sa.text("SELECT * FROM provenance_jobs")))
    ] == [archived]


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT @jobs.attempts, @files.size AS files FROM @jobs JOIN @files ON @files.job_id = @jobs.id",
        "SELECT 1 FROM @history, @jobs WHERE @jobs.name = 'FROM jobs, it\\'s jobs.id' FOR UPDATE",
        "UPDATE @kept_usage SET files=(@kept_usage.files + %(files)s)",
        "INSERT INTO `@jobs` (id, attempts) VALUES (1,'DELETE FROM jobs')",
        "INSERT INTO @usage_sums (jobs) VALUES (%s) ON DUPLICATE KEY UPDATE a = 1, jobs = @usage_sums.jobs",
        "DELETE FROM @attempts WHERE @attempts.job_id IN (SELECT jobs_1.id FROM @jobs AS jobs_1)",
        "CREATE INDEX jobs_by_group ON @jobs (listed_group, id)",
        "DESCRIBE `jobs`.`@jobs`",
        "DESCRIBE `jobs`.`provenance_version`",
        "SHOW FULL TABLES FROM `jobs`",
    ],
)
def test_only_the_names_of_tables_get_the_prefix(statement):
    assert add_prefix(statement.replace("@", "")) == statement.replace("@", "provenance_")


@pytest.mark.server
def test_a_database_setting_that_cant_work_is_named():
    server = MariaDB(memory_folder(), ["--innodb-file-per-table=OFF", "--log-bin", "--server-id=1"])
    try:
        url = server.new_database()
        for name, wrong, right in (
            ("binlog_format", "STATEMENT", "MIXED"),
            ("innodb_default_row_format", "compact", "dynamic"),
            ("max_allowed_packet", 2**20, 2**24),
        ):
            server._run(f"SET GLOBAL {name} = {wrong}")
            with pytest.raises(BadInput, match=f"has {name}={wrong}: set it"):
                migrations.upgrade(Database(url))
            server._run(f"SET GLOBAL {name} = {right}")
        server._run("SET GLOBAL sql_safe_updates = 1, GLOBAL sql_select_limit = 1")
        migrations.upgrade(Database(url))
        server._run("SET GLOBAL binlog_format = STATEMENT")
        assert len(Database(url).read(lambda tx: tx.rows(sa.select(tables.counters)))) > 1
        with pytest.raises(Unavailable, match="has binlog_format=STATEMENT: set it"):
            Database(url).write(lambda tx: tx.execute(tables.counters.update(), value=1))
        with (
            pytest.raises(Unavailable, match="has binlog_format=STATEMENT: set it"),
            snapshots(Database(url), Database(url)),
        ):
            pass
    finally:
        server.remove()
