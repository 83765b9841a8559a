"""When output was fetched, and what each owner keeps outside the sandbox store."""

from sqlalchemy import Column, Index

from dirac_wms.db.migrations import add_column, create_table
from dirac_wms.db.types import FLAG, ID, INT, REAL

revision = "17"
down_revision = "16"


def upgrade() -> None:
    create_table(
        "fetches",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("root_id", ID, nullable=False),
        Column("attempt", INT, nullable=False),
        Column("kinds", INT, nullable=False),
        Column("fetched_at", REAL),
        Column("archived", FLAG, nullable=False),
        Column("position", ID, nullable=False),
        Index("fetches_by_time", "archived", "fetched_at"),
        Index("fetches_by_root", "root_id", "fetched_at"),
    )
    add_column("sandbox_usage", Column("archived_files", ID))
    add_column("sandbox_usage", Column("archived_size", ID))
