"""Followed logs, rendezvous and delegated credentials."""

from sqlalchemy import Column, Index

from dirac_wms.db.migrations import create_table
from dirac_wms.db.types import BYTES, HASH, ID, INT, NAME, REAL, TEXT, WORD

revision = "4"
down_revision = "3"


def upgrade() -> None:
    create_table(
        "log_windows",
        Column("id", ID, primary_key=True, autoincrement=False),
        Column("job_id", ID, nullable=False),
        Column("number", INT, nullable=False),
        Column("stream", WORD, nullable=False),
        Column("start", ID, nullable=False),
        Column("filled_to", ID, nullable=False),
        Column("expires_at", REAL, nullable=False),
        Index("log_windows_by_job", "job_id"),
    )
    create_table(
        "log_chunks",
        Column("window_id", ID, primary_key=True, autoincrement=False),
        Column("ends_at", ID, primary_key=True, autoincrement=False),
        Column("data", BYTES, nullable=False),
    )
    create_table(
        "check_ins",
        Column("parent_id", ID, primary_key=True, autoincrement=False),
        Column("barrier", NAME, primary_key=True),
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("number", INT, nullable=False),
        Column("message", TEXT, nullable=False),
        Index("check_ins_by_job", "job_id"),
    )
    create_table(
        "credentials",
        Column("owner", NAME, primary_key=True),
        Column("kind", WORD, primary_key=True),
        Column("version", HASH, nullable=False),
        Column("sealed", BYTES, nullable=False),
        Column("delegated_at", REAL, nullable=False),
        Column("expires_at", REAL),
    )
