"""A campaign's blocks, one for each value or node, and their final merges."""

from sqlalchemy import Column, Index

from dirac_wms.db.migrations import add_column, create_table
from dirac_wms.db.types import ID, TEXT

revision = "25"
down_revision = "24"


def upgrade() -> None:
    add_column("progress", Column("blocks", TEXT))
    create_table(
        "block_merges",
        Column("merge_id", ID, primary_key=True, autoincrement=False),
        Column("root_id", ID, nullable=False),
        Column("first_id", ID, nullable=False),
        Column("last_id", ID, nullable=False),
        Index("block_merges_by_root", "root_id"),
    )
