"""What a parent's final merge said that it did."""

from sqlalchemy import Column

from dirac_wms.db.migrations import add_column
from dirac_wms.db.types import TEXT

revision = "15"
down_revision = "14"


def upgrade() -> None:
    add_column("progress", Column("merge_status", TEXT))
