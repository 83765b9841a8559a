"""Second attempts."""

from sqlalchemy import Column

from dirac_wms.db.migrations import add_column
from dirac_wms.db.types import FLAG, INT, TEXT

revision = "11"
down_revision = "10"


def upgrade() -> None:
    add_column("jobs", Column("second_attempt", TEXT))
    add_column("jobs", Column("numbered", INT))
    add_column("attempts", Column("speculative", FLAG))
