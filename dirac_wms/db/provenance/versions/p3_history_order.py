"""The archived history in the order of commits, for subscribers that catch up."""

from alembic import op
from sqlalchemy import inspect

revision = "3"
down_revision = "2"


def upgrade() -> None:
    # MySQL commits a CREATE by itself, so it may exist from an interrupted upgrade.
    if "history_by_id" not in {index["name"] for index in inspect(op.get_bind()).get_indexes("history")}:
        op.create_index("history_by_id", "history", ["id"])
