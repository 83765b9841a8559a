"""Which job a remake stands for, and when an upload was lost."""

from alembic import op
from sqlalchemy import Column, inspect

from dirac_wms.db.migrations import add_column
from dirac_wms.db.types import ID

revision = "19"
down_revision = "18"


def upgrade() -> None:
    add_column("producers", Column("repeats", ID))
    if "producers_by_repeated" not in {
        each["name"] for each in inspect(op.get_bind()).get_indexes("producers")
    }:
        op.create_index("producers_by_repeated", "producers", ["repeats"])
    add_column("uploads", Column("lost_after", ID))
