"""Open-ended campaigns: their files, and the log from which they learn of new ones."""

from sqlalchemy import Column, Index

from dirac_wms.db.migrations import add_column, add_counters, create_table
from dirac_wms.db.types import FLAG, ID, INT, NAME, REAL, TEXT, WORD

revision = "29"
down_revision = "28"


def upgrade() -> None:
    for name in ("taken", "done", "failed", "waiting", "refused"):
        add_column("progress", Column(f"files_{name}", INT))
    add_column("progress", Column("closing", WORD))
    create_table(
        "file_changes",
        Column("id", ID, primary_key=True, autoincrement=False),
        Column("name", NAME, nullable=False),
    )
    create_table(
        "intakes",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("revision", ID, nullable=False),
        Column("stage", WORD, nullable=False),
        Column("last_change", ID, nullable=False),
        Column("listed", INT, nullable=False),
        Column("is_busy", FLAG, nullable=False),
        Column("due_at", REAL),
    )
    create_table(
        "intake_files",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("name", NAME, primary_key=True),
        Column("subjob_id", ID, nullable=False),
        Column("maker_id", ID, nullable=False),
        Column("seen_at", REAL, nullable=False),
        Column("problem", TEXT),
        Index("intake_files_by_subjob", "job_id", "subjob_id", "name"),
    )
    add_counters(file_changes=0)
