"""Servers, their duties and their news."""

from sqlalchemy import Column

from dirac_wms.db.migrations import add_counters, create_table
from dirac_wms.db.types import HASH, ID, NAME, REAL, TEXT

revision = "9"
down_revision = "8"


def upgrade() -> None:
    create_table(
        "servers",
        Column("id", HASH, primary_key=True, autoincrement=False),
        Column("place", TEXT, nullable=False),
        Column("url", TEXT, nullable=False),
        Column("services", TEXT, nullable=False),
        Column("setup", TEXT, nullable=False),
        Column("started_at", REAL, nullable=False),
        Column("expires_at", REAL, nullable=True),
        Column("bulletin", ID, nullable=False),
    )
    create_table(
        "duty_holders",
        Column("duty", NAME, primary_key=True, autoincrement=False),
        Column("server_id", HASH, nullable=False),
    )
    create_table(
        "bulletins",
        Column("server_id", HASH, primary_key=True, autoincrement=False),
        Column("number", ID, primary_key=True, autoincrement=False),
        Column("news", TEXT, nullable=False),
    )
    add_counters(servers=0)
