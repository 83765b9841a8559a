"""Redos, the jobs whose files they have outdated, and the names that they have changed."""

from sqlalchemy import Column, Index

from dirac_wms.db.migrations import create_table
from dirac_wms.db.types import FLAG, ID, NAME, REAL, TEXT, WORD

revision = "28"
down_revision = "27"


def upgrade() -> None:
    create_table(
        "redos",
        Column("id", ID, primary_key=True, autoincrement=True),
        Column("asked_by", NAME, nullable=False),
        Column("scope", NAME, nullable=False),
        Column("reason", TEXT, nullable=False),
        Column("names", TEXT),
        Column("is_walked", FLAG, nullable=False),
        Column("due_at", REAL, nullable=False),
        sqlite_autoincrement=True,
    )
    create_table(
        "redo_jobs",
        Column("redo_id", ID, primary_key=True, autoincrement=False),
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("step", WORD, nullable=False),
        Index("redo_jobs_by_job", "job_id"),
        Index("redo_jobs_by_step", "redo_id", "step", "job_id"),
    )
    create_table(
        "outdated_jobs",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("root_id", ID, nullable=False),
        Column("scope", NAME, nullable=False),
        Column("may_add", FLAG, nullable=False),
        Index("outdated_by_root", "root_id", "may_add", "job_id"),
    )
    create_table(
        "redone_files",
        Column("id", ID, primary_key=True, autoincrement=True),
        Column("name", NAME, nullable=False),
        Column("scope", NAME, nullable=False),
        Column("file_id", ID, nullable=False),
        Column("last_job_id", ID, nullable=False),
        Column("redo_id", ID, nullable=False),
        Column("is_accepted", FLAG, nullable=False),
        Column("maker_id", ID, nullable=False),
        Column("is_new", FLAG, nullable=False),
        Column("version", ID, nullable=False),
        Column("noted_at", REAL, nullable=False),
        Index("redone_by_name", "name", "scope", unique=True),
        Index("redone_by_redo", "redo_id"),
        Index("redone_by_maker", "maker_id", "is_new", "version"),
        sqlite_autoincrement=True,
    )
