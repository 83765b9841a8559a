"""How much work an attempt took over from a checkpoint, and how much of its own it saved."""

from sqlalchemy import Column

from dirac_wms.db.migrations import add_column
from dirac_wms.db.types import REAL

revision = "13"
down_revision = "12"


def upgrade() -> None:
    add_column("attempts", Column("resumed_seconds", REAL))
    add_column("attempts", Column("saved_seconds", REAL))
