"""How long each grid queue's jobs take."""

from sqlalchemy import Column

from dirac_wms.db.migrations import create_table
from dirac_wms.db.types import ID, REAL

revision = "20"
down_revision = "19"


def upgrade() -> None:
    create_table(
        "job_lengths",
        Column("queue_id", ID, primary_key=True, autoincrement=False),
        Column("jobs", REAL, nullable=False),
        Column("seconds", REAL, nullable=False),
        Column("squares", REAL, nullable=False),
    )
