"""The portal's sessions and one-time links."""

from sqlalchemy import Column, Index

from dirac_wms.db.migrations import create_table
from dirac_wms.db.types import HASH, ID, NAME, REAL, TEXT, WORD

revision = "10"
down_revision = "9"


def upgrade() -> None:
    create_table(
        "portal_sessions",
        Column("sha256", HASH, primary_key=True, autoincrement=False),
        Column("token_id", ID, nullable=False),
        Column("role", WORD, nullable=False),
        Column("owner", NAME, nullable=False),
        Column("owner_group", NAME, nullable=False),
        Column("sites", TEXT, nullable=False),
        Column("rights", TEXT, nullable=False),
        Column("created_at", REAL, nullable=False),
        Column("expires_at", REAL, nullable=False),
        Column("token_expires_at", REAL, nullable=True),
        Index("portal_sessions_by_owner", "owner"),
        Index("portal_sessions_by_expiry", "expires_at"),
    )
