"""How long each grid queue's jobs take, and the use that fair share no longer counts."""

from sqlalchemy import Column

from dirac_wms.db.migrations import create_table
from dirac_wms.db.types import ID, NAME, REAL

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
    create_table(
        "write_offs",
        Column("owner_group", NAME, primary_key=True),
        Column("owner", NAME, primary_key=True),
        Column("weight", REAL, nullable=False),
        Column("amount", REAL, nullable=False),
        Column("at", REAL, nullable=False),
    )
