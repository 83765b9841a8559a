"""Versions of a submission's program, and families that come back from the archive."""

from sqlalchemy import Column

from dirac_wms.db.migrations import add_column
from dirac_wms.db.types import INT, TEXT, WORD

revision = "10"
down_revision = "9"


def upgrade() -> None:
    add_column("jobs", Column("version", INT, nullable=False, server_default="1"))
    add_column("jobs", Column("booked", INT, nullable=False, server_default="0"))
    add_column("attempts", Column("version", INT, nullable=False, server_default="1"))
    add_column("progress", Column("versions", TEXT))
    add_column("progress", Column("mending", WORD))
    add_column("progress", Column("mended", INT, nullable=False, server_default="0"))
