import socket

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from dirac_wms.core.errors import BadInput, Unavailable
from dirac_wms.db import migrations, tables
from dirac_wms.db.database import Database
from dirac_wms.db.provenance.all_tables import metadata
from dirac_wms.db.provenance.database import ProvenanceDb, upgrade
from dirac_wms.server.stores import open_provenance_db
from tests.support.needs import free_port


def differences(tx):
    options = {"version_table": "provenance_version"}
    return compare_metadata(MigrationContext.configure(tx.connection, opts=options), metadata)


def test_it_gets_the_declared_schema_at_first_use_and_after_an_interrupted_upgrade(database_url):
    archive = ProvenanceDb(database_url)
    assert archive.read(differences) == []
    archive.write(lambda tx: tables.lineage.drop(tx.connection))
    archive.write(lambda tx: tx.execute(sa.text("DELETE FROM provenance_version")))
    upgrade(archive)
    assert archive.read(differences) == []
    archive.close()


def test_a_job_db_or_another_file_is_refused(tmp_path):
    job_db = Database(f"sqlite:///{tmp_path}/jobs.db")
    migrations.upgrade(job_db)
    job_db.close()
    with pytest.raises(BadInput, match="needs a database of its own"):
        open_provenance_db(f"sqlite:///{tmp_path}/jobs.db")
    (tmp_path / "notes").write_text("not a database " * 100)
    with pytest.raises(BadInput, match="can't be opened"):
        open_provenance_db(f"sqlite:///{tmp_path}/notes")


def test_one_that_is_out_of_reach_is_opened_all_the_same_and_named(tmp_path):
    archive = open_provenance_db(f"mysql://wms:hunter2@127.0.0.1:{free_port()}/old")
    with pytest.raises(Unavailable, match="the Provenance DB is not available") as refusal:
        archive.read(differences)
    assert "hunter2" not in refusal.value.message


def test_one_that_hangs_holds_up_neither_the_start_nor_later_calls(tmp_path, monkeypatch):
    monkeypatch.setattr("dirac_wms.db.provenance.database.STALL_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        archive = open_provenance_db(f"mysql://wms@127.0.0.1:{mute.getsockname()[1]}/old")
        with mute.accept()[0], pytest.raises(Unavailable, match="does not answer"):
            archive.read(differences)
