"""Uploads under way, the names that unfinished jobs will write, and the inputs that they rely on."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy import Column, Index

from dirac_wms.db.migrations import add_counters, create_table
from dirac_wms.db.types import FLAG, HASH, ID, NAME, REAL, TEXT, WORD

revision = "16"
down_revision = "15"


def upgrade() -> None:
    create_table(
        "producers",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("owner", NAME, nullable=False),
        Column("owner_group", NAME, nullable=False),
        Column("first_id", ID, nullable=False),
        Column("last_id", ID, nullable=False),
        Column("merge_id", ID),
        Column("replaces", FLAG, nullable=False),
        Column("taken_by", ID, nullable=False),
        Column("wrote", FLAG, nullable=False),
        Index("producers_by_merge", "merge_id"),
    )
    create_table(
        "output_claims",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("name", NAME, primary_key=True),
        Column("root_id", ID, nullable=False),
        Column("kind", WORD, nullable=False),
        Column("start", NAME),
        Column("taken_by", ID, nullable=False),
        Index("claims_by_name", "name"),
        Index("claims_by_start", "kind", "start"),
        Index("claims_by_root", "root_id", "kind"),
    )
    create_table(
        "output_covers",
        Column("outline", NAME, primary_key=True),
        Column("start", NAME, primary_key=True),
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("root_id", ID, nullable=False),
        Column("events", ID, nullable=False),
        Index("covers_by_job", "job_id"),
        Index("covers_by_root", "root_id"),
        Index("covers_by_size", "outline", "events"),
    )
    create_table(
        "retired_files",
        Column("id", ID, primary_key=True, autoincrement=True),
        Column("name", NAME, nullable=False),
        Column("sha256", HASH, nullable=False),
        Column("root_id", ID, nullable=False),
        Column("retired_at", REAL, nullable=False),
        Index("retired_by_name", "name"),
        sqlite_autoincrement=True,
    )
    create_table("superseded_names", Column("name", NAME, primary_key=True))
    create_table(
        "input_pins",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("retired_id", ID, nullable=False),
        Index("pins_by_age", "retired_id"),
    )
    create_table(
        "uploads",
        Column("id", HASH, primary_key=True),
        Column("owner", NAME, nullable=False),
        Column("owner_group", NAME, nullable=False),
        Column("target", NAME, nullable=False),
        Column("overwrite", FLAG, nullable=False),
        Column("state", WORD, nullable=False),
        Column("heard_at", REAL, nullable=False),
        Index("uploads_by_state", "state", "heard_at"),
    )
    create_table(
        "upload_files",
        Column("upload_id", HASH, primary_key=True),
        Column("name", NAME, primary_key=True),
        Column("size", ID, nullable=False),
        Column("sha256", HASH, nullable=False),
        Column("element", NAME, nullable=False),
        Column("path", TEXT, nullable=False),
    )
    jobs = sa.table("jobs", sa.column("id"))
    add_counters(unclaimed=op.get_bind().scalar(sa.select(sa.func.max(jobs.c.id))) or 0)
