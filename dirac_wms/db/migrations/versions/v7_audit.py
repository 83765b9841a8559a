"""The audit trail."""

from sqlalchemy import Column, Index

from dirac_wms.db.migrations import create_table
from dirac_wms.db.types import ID, NAME, REAL, TEXT, WORD

revision = "7"
down_revision = "6"


def upgrade() -> None:
    create_table(
        "audit",
        Column("id", ID, primary_key=True, autoincrement=True),
        Column("time", REAL, nullable=False),
        Column("owner", NAME, nullable=False),
        Column("role", WORD, nullable=False),
        Column("token_id", ID, nullable=False),
        Column("action", NAME, nullable=False),
        Column("arguments", TEXT, nullable=False),
        Column("outcome", WORD, nullable=False),
        Column("result", TEXT, nullable=False),
        Index("audit_by_owner", "owner", "id"),
        Index("audit_by_action", "action", "id"),
        sqlite_autoincrement=True,
    )
