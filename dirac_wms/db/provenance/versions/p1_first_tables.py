"""The first tables."""

from alembic import op
from sqlalchemy import Column, Index, PrimaryKeyConstraint

from dirac_wms.db.migrations import add_counters, create_table
from dirac_wms.db.provenance.tables import MIRRORED
from dirac_wms.db.types import ID, REAL, WORD

revision = "1"
down_revision = None


def upgrade() -> None:
    # These get the Job DB's columns of today. `add_column` in a later migration allows for that.
    for table in MIRRORED:
        table.create(op.get_bind(), checkfirst=True)
        for index in table.indexes:
            index.create(op.get_bind(), checkfirst=True)
    create_table(
        "families",
        Column("job_id", ID, autoincrement=False),
        Column("ended_at", REAL, nullable=False),
        Column("sandboxes", WORD, nullable=False),
        Column("position", ID, nullable=False),
        Column("due_at", REAL),
        PrimaryKeyConstraint("job_id"),
        Index("families_by_end", "sandboxes", "ended_at"),
        Index("families_by_due", "due_at"),
    )
    add_counters(recorded=0)
