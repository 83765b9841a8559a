"""Which installation the database belongs to."""

from sqlalchemy import Column

from dirac_wms.db.migrations import create_table
from dirac_wms.db.types import TEXT, WORD

revision = "8"
down_revision = "7"


def upgrade() -> None:
    create_table(
        "installation", Column("name", WORD, primary_key=True), Column("value", TEXT, nullable=False)
    )
