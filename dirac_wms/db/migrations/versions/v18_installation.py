"""Which installation the database belongs to, and what backups, restores and copies have to tell servers."""

from sqlalchemy import Column

from dirac_wms.db.migrations import create_table
from dirac_wms.db.types import TEXT, WORD

revision = "18"
down_revision = "17"


def upgrade() -> None:
    create_table(
        "installation", Column("name", WORD, primary_key=True), Column("value", TEXT, nullable=False)
    )
