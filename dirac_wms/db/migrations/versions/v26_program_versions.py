"""Versions of a submission's program, and families that come back from the archive."""

from alembic import op
from sqlalchemy import Column, inspect

from dirac_wms.db.migrations import add_column
from dirac_wms.db.types import FLAG, INT, TEXT, WORD

revision = "26"
down_revision = "25"


def upgrade() -> None:
    add_column("jobs", Column("version", INT, nullable=False, server_default="1"))
    add_column("jobs", Column("booked", INT, nullable=False, server_default="0"))
    add_column("attempts", Column("version", INT, nullable=False, server_default="1"))
    add_column("progress", Column("versions", TEXT))
    add_column("progress", Column("mending", WORD))
    add_column("progress", Column("mended", INT, nullable=False, server_default="0"))
    add_column("departures", Column("is_returning", FLAG))
    if "progress_by_mending" not in {each["name"] for each in inspect(op.get_bind()).get_indexes("progress")}:
        op.create_index("progress_by_mending", "progress", ["mending"])
