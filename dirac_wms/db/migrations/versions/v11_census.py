"""Summaries of the live jobs."""

from sqlalchemy import Column

from dirac_wms.db.migrations import add_counters, create_table
from dirac_wms.db.types import ID, INT, NAME, REAL, TEXT, WORD

revision = "11"
down_revision = "10"


def upgrade() -> None:
    create_table(
        "job_blocks",
        Column("block", ID, primary_key=True, autoincrement=False),
        Column("marks", TEXT, nullable=False),
    )
    create_table(
        "block_labels",
        Column("block", ID, primary_key=True, autoincrement=False),
        Column("earliest", REAL, nullable=False),
        Column("latest", REAL, nullable=False),
        Column("names", TEXT, nullable=False),
    )
    create_table(
        "job_samples",
        Column("step", INT, primary_key=True, autoincrement=False),
        Column("slot", ID, primary_key=True, autoincrement=False),
        Column("owner", NAME, primary_key=True, autoincrement=False),
        Column("data", TEXT, nullable=False),
    )
    create_table(
        "sum_editions",
        Column("made", ID, primary_key=True, autoincrement=False),
        Column("archived", ID, nullable=False),
        Column("due_at", REAL, nullable=False),
    )
    create_table(
        "live_sums",
        Column("made", ID, primary_key=True, autoincrement=False),
        Column("kind", WORD, primary_key=True, autoincrement=False),
        Column("step", INT, primary_key=True, autoincrement=False),
        Column("began", ID, primary_key=True, autoincrement=False),
        Column("number", INT, primary_key=True, autoincrement=False),
        Column("owner", NAME, nullable=False),
        Column("owner_group", NAME, nullable=False),
        Column("site", NAME, nullable=False),
        Column("job_type", NAME, nullable=False),
        Column("parent_id", ID, nullable=False),
        Column("outcome", WORD, nullable=False),
        Column("cause", NAME, nullable=False),
        Column("cpu_seconds", REAL, nullable=False),
        Column("core_seconds", REAL, nullable=False),
        Column("measured_seconds", REAL, nullable=False),
        Column("wasted_seconds", REAL, nullable=False),
        Column("busy_seconds", REAL, nullable=False),
        Column("wait_seconds", REAL, nullable=False),
        Column("jobs", ID, nullable=False),
        Column("attempts", ID, nullable=False),
        Column("starts", ID, nullable=False),
        Column("failures", ID, nullable=False),
        Column("losses", ID, nullable=False),
        Column("running", ID, nullable=False),
        Column("memory_mb", REAL, nullable=False),
    )
    add_counters(marked=0)
