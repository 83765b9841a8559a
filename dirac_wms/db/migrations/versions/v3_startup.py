"""Pilots' files and logs."""

from sqlalchemy import Column, Index

from dirac_wms.db.migrations import create_table
from dirac_wms.db.types import BYTES, HASH, ID, INT, NAME, REAL, TEXT

revision = "3"
down_revision = "2"


def upgrade() -> None:
    create_table(
        "pilot_files",
        Column("sha256", HASH, primary_key=True),
        Column("size", ID, nullable=False),
        Column("used_at", REAL, nullable=False),
    )
    create_table(
        "pilot_file_parts",
        Column("sha256", HASH, primary_key=True),
        Column("part", INT, primary_key=True, autoincrement=False),
        Column("data", BYTES, nullable=False),
    )
    create_table(
        "pilot_sets",
        Column("site", NAME, primary_key=True),
        Column("sha256", HASH, nullable=False),
        Column("manifest", TEXT, nullable=False),
        Column("published_by", NAME, nullable=False),
        Column("published_at", REAL, nullable=False),
    )
    create_table(
        "pilot_logs",
        Column("pilot_id", ID, primary_key=True, autoincrement=False),
        Column("data", BYTES, nullable=False),
        Column("saved_at", REAL, nullable=False),
        Index("pilot_logs_by_age", "saved_at"),
    )
