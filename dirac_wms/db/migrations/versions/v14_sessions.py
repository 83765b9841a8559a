"""Deadlines, marks on jobs, and the signal that ended a payload."""

from sqlalchemy import Column, Index

from dirac_wms.db.migrations import add_column, create_table
from dirac_wms.db.types import HASH, ID, INT, REAL

revision = "14"
down_revision = "13"


def upgrade() -> None:
    create_table(
        "cutoffs",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("due_at", REAL, nullable=False),
        Index("cutoffs_by_due", "due_at"),
    )
    create_table(
        "marks",
        Column("mark", HASH, primary_key=True),
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("claimant", HASH, nullable=False),
    )
    add_column("results", Column("ending_signal", INT))
