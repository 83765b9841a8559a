"""How long each server keeps pilots waiting."""

from sqlalchemy import Column

from dirac_wms.db.migrations import add_column
from dirac_wms.db.types import REAL

revision = "13"
down_revision = "12"


def upgrade() -> None:
    add_column("servers", Column("delay_seconds", REAL, nullable=True))
