"""Whether a pilot was cancelled for lack of work."""

from sqlalchemy import Column

from dirac_wms.db.migrations import add_column
from dirac_wms.db.types import FLAG

revision = "4"
down_revision = "3"


def upgrade() -> None:
    add_column("pilots", Column("unneeded", FLAG, nullable=True))
