"""Policies, lessons and quarantines."""

from sqlalchemy import Column

from dirac_wms.db.migrations import add_column
from dirac_wms.db.types import TEXT

revision = "2"
down_revision = "1"


def upgrade() -> None:
    add_column("jobs", Column("learned", TEXT))
    add_column("attempts", Column("orders", TEXT))
    add_column("attempts", Column("parameters", TEXT))
