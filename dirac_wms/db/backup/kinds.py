"""The two kinds of database, for the tools that treat both alike."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from dirac_wms.db import migrations
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.provenance import all_tables as provenance_tables
from dirac_wms.db.provenance import database as provenance
from dirac_wms.db.tables import all_tables


@dataclass(frozen=True)
class DatabaseKind:
    title: str
    file_name: str
    metadata: sa.MetaData
    version_table: str
    scripts: Path
    upgrade: Callable[[Database], None]

    def revision(self, tx: Transaction) -> str:
        """Empty if the database has no schema of this kind."""
        if not sa.inspect(tx.connection).has_table(self.version_table):
            return ""
        return tx.scalar(sa.select(self._version())) or ""

    def stamp(self, tx: Transaction, revision: str) -> None:
        tx.execute(sa.update(self._version()).values(version_num=revision))

    def create(self, database: Database, revision: str) -> None:
        """Gives a new database the schema of this revision, which may be an old one."""

        def migrate(tx: Transaction) -> None:
            config = Config(attributes={"connection": tx.connection})
            config.set_main_option("script_location", str(self.scripts).replace("%", "%%"))
            command.upgrade(config, revision)

        database.write(migrate)

    def _version(self) -> sa.TableClause:
        return sa.table(self.version_table, sa.column("version_num"))


JOB_DB = DatabaseKind(
    "Job DB",
    "jobs.db",
    all_tables.metadata,
    "alembic_version",
    Path(migrations.__file__).parent,
    migrations.upgrade,
)
PROVENANCE_DB = DatabaseKind(
    "Provenance DB",
    "provenance.db",
    provenance_tables.metadata,
    "provenance_version",
    Path(provenance.__file__).parent,
    provenance.upgrade,
)
KINDS = (JOB_DB, PROVENANCE_DB)
