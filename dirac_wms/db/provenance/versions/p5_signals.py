"""The signal that ended a payload."""

from sqlalchemy import Column

from dirac_wms.db.migrations import add_column
from dirac_wms.db.types import INT

revision = "5"
down_revision = "4"


def upgrade() -> None:
    add_column("results", Column("ending_signal", INT))
