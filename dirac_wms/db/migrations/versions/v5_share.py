"""Shares and limits."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy import Column, Index

from dirac_wms.db.migrations import create_table
from dirac_wms.db.types import ID, NAME, REAL

revision = "5"
down_revision = "4"

_RUNNING_NOW = """
INSERT INTO core_use
SELECT jobs.owner_group, jobs.owner, SUM(attempts.cores), 0, MAX(attempts.started_at)
FROM attempts JOIN jobs ON jobs.id = attempts.job_id
WHERE attempts.holder_id > 0 AND attempts.started_at IS NOT NULL
GROUP BY jobs.owner_group, jobs.owner
"""


def upgrade() -> None:
    create_table(
        "weights",
        Column("owner_group", NAME, primary_key=True, autoincrement=False),
        Column("owner", NAME, primary_key=True, autoincrement=False),
        Column("weight", REAL, nullable=False),
    )
    create_table(
        "limits",
        Column("id", ID, primary_key=True, autoincrement=True),
        Column("owner_group", NAME, nullable=False),
        Column("owner", NAME, nullable=False),
        Column("site", NAME, nullable=False),
        Column("job_type", NAME, nullable=False),
        Column("max_jobs", ID, nullable=True),
        Column("max_cores", ID, nullable=True),
        Index("limits_by_site", "site"),
        sqlite_autoincrement=True,
    )
    core_use = create_table(
        "core_use",
        Column("owner_group", NAME, primary_key=True, autoincrement=False),
        Column("owner", NAME, primary_key=True, autoincrement=False),
        Column("cores", ID, nullable=False),
        Column("core_seconds", REAL, nullable=False),
        Column("at", REAL, nullable=False),
    )
    create_table(
        "site_loads",
        Column("queue_id", ID, primary_key=True, autoincrement=False),
        Column("site", NAME, primary_key=True, autoincrement=False),
        Column("jobs", ID, nullable=False),
    )
    create_table(
        "queue_changes",
        Column("queue_id", ID, primary_key=True, autoincrement=False),
        Column("version", ID, nullable=False),
        Index("queue_changes_by_version", "version"),
    )
    create_table(
        "reservations",
        Column("pilot_id", ID, primary_key=True, autoincrement=False),
        Column("queue_id", ID, nullable=False),
        Column("since", REAL, nullable=False),
    )
    lookups = create_table(
        "queue_lookups",
        Column("queue_id", ID, primary_key=True, autoincrement=False),
        Column("at", REAL, nullable=False),
    )
    op.execute(lookups.delete())
    op.execute(sa.text("INSERT INTO queue_lookups SELECT id, 0 FROM queues"))
    op.execute(core_use.delete())
    op.execute(sa.text(_RUNNING_NOW))
