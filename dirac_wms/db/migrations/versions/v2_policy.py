"""Policies, lessons and quarantines."""

from alembic import op
from sqlalchemy import Column, Index, text

from dirac_wms.db.migrations import add_column, create_table
from dirac_wms.db.types import FLAG, ID, INT, NAME, REAL, TEXT, WORD

revision = "2"
down_revision = "1"


def upgrade() -> None:
    add_column("jobs", Column("learned", TEXT))
    add_column("attempts", Column("orders", TEXT))
    add_column("attempts", Column("parameters", TEXT))
    create_table(
        "policies",
        Column("scope", WORD, primary_key=True, autoincrement=False),
        Column("subject", NAME, primary_key=True, autoincrement=False),
        Column("ce", NAME, primary_key=True, autoincrement=False),
        Column("name", WORD, primary_key=True, autoincrement=False),
        Column("value", TEXT, nullable=False),
    )
    create_table(
        "policy_names",
        Column("position", INT, primary_key=True, autoincrement=False),
        Column("name", NAME, nullable=False),
    )
    create_table(
        "quarantines",
        Column("node", NAME, primary_key=True, autoincrement=False),
        Column("since", REAL, nullable=False),
        Column("probe_at", REAL, nullable=False),
        Column("probes", INT, nullable=False),
        Column("reason", TEXT, nullable=False),
    )
    create_table(
        "strikes",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("number", INT, primary_key=True, autoincrement=False),
        Column("node", NAME, nullable=False),
        Column("outcome", WORD, nullable=False),
        Column("message", TEXT, nullable=False),
        Column("seconds", REAL, nullable=False),
        Column("time", REAL, nullable=False),
        Column("refunded", FLAG, nullable=False),
        Index("strikes_by_node", "node", "time"),
    )
    create_table(
        "lessons",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("resource", WORD, primary_key=True, autoincrement=False),
        Column("asked", ID, primary_key=True, autoincrement=False),
        Column("raised", ID, nullable=False),
        Column("taught", INT, nullable=False),
        Column("pending", FLAG, nullable=False),
        Index("lessons_by_pending", "pending"),
    )
    if not op.get_bind().execute(text("SELECT 1 FROM counters WHERE name = 'policy'")).first():
        op.execute("INSERT INTO counters (name, value) VALUES ('policy', 0)")
