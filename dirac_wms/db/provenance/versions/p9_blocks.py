"""A campaign's blocks, one for each value or node."""

from sqlalchemy import Column

from dirac_wms.db.migrations import add_column
from dirac_wms.db.types import TEXT

revision = "9"
down_revision = "8"


def upgrade() -> None:
    add_column("progress", Column("blocks", TEXT))
