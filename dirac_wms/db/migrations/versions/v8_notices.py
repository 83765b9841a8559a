"""The messages that jobs' `Notify` addresses are to get."""

from sqlalchemy import Column, Index

from dirac_wms.db.migrations import create_table
from dirac_wms.db.types import ID, NAME, REAL, WORD

revision = "8"
down_revision = "7"


def upgrade() -> None:
    create_table(
        "notices",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("owner", NAME, nullable=False),
        Column("address", NAME, nullable=False),
        Column("stage", WORD, nullable=False),
        Column("ended_at", REAL),
        Column("due_at", REAL),
        Index("notices_by_due", "stage", "due_at"),
        Index("notices_by_owner", "owner", "stage"),
    )
