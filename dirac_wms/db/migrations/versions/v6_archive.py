"""Archiving, expiry and retention."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy import Column, Index

from dirac_wms.db.migrations import add_counters, create_table
from dirac_wms.db.schema import column, key, optional
from dirac_wms.db.types import FLAG, HASH, ID, INT, NAME, REAL, WORD

revision = "6"
down_revision = "5"


def upgrade() -> None:
    create_table(
        "endings",
        key("job_id", ID),
        *(optional(name, REAL) for name in ("lifetime", "ended_at", "due_at")),
        column("purge", FLAG),
        Index("endings_by_due", "due_at", "ended_at"),
    )
    create_table(
        "departures",
        key("job_id", ID),
        column("first_id", ID),
        *(column(name, INT) for name in ("size", "copied", "planned", "cleared")),
        column("purge", FLAG),
    )
    create_table("archived_groups", key("bucket", INT))
    create_table(
        "dependencies",
        *(key(name, ID) for name in ("job_id", "needed_id")),
        optional("state", WORD),
        Index("dependencies_by_need", "needed_id"),
    )
    create_table(
        "deadlines",
        key("job_id", ID),
        Column("due_at", REAL, nullable=False),
        Column("attribute", WORD, nullable=False),
        Column("position", INT, nullable=False),
        Index("deadlines_by_due", "due_at"),
    )
    create_table(
        "stored",
        key("id", ID, serial=True),
        Column("sha256", HASH, nullable=False),
        Column("due_at", REAL),
        Column("doomed", FLAG, nullable=False),
        Index("stored_by_hash", "sha256", unique=True),
        Index("stored_by_due", "due_at"),
        sqlite_autoincrement=True,
    )
    create_table(
        "holds",
        key("sha256", HASH),
        key("owner", NAME),
        key("job_id", ID),
        key("is_input", FLAG),
        Column("size", ID, nullable=False),
        Column("due_at", REAL),
        Index("holds_by_job", "job_id"),
        Index("holds_by_due", "due_at"),
    )
    create_table("sandbox_usage", key("owner", NAME), column("files", ID), column("size", ID))
    lineage = sa.Table("lineage", sa.MetaData(), Column("name", NAME))
    Index("lineage_by_name", lineage.c.name).create(op.get_bind(), checkfirst=True)
    last_id: Any = op.get_bind().scalar(sa.text("SELECT value FROM counters WHERE name = 'job'"))
    add_counters(noted=0, archived=0, archived_id=0, unlisted=last_id)
