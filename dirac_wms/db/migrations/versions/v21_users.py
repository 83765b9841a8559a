"""Users and their standing, tokens that come from other tokens, and which token delegated a credential."""

from sqlalchemy import Column

from dirac_wms.db.migrations import add_column, create_table
from dirac_wms.db.types import FLAG, HASH, ID, NAME, REAL, TEXT, WORD

revision = "21"
down_revision = "20"


def upgrade() -> None:
    create_table(
        "users",
        Column("name", NAME, primary_key=True),
        Column("state", WORD, nullable=False),
        Column("reason", TEXT, nullable=False),
        Column("changed_at", REAL, nullable=False),
        Column("settled", FLAG, nullable=False),
        Column("owner_group", NAME, nullable=False),
        Column("regrouped_at", REAL),
    )
    add_column("tokens", Column("parent_id", ID))
    add_column("tokens", Column("agent_key", HASH))
    add_column("tokens", Column("current_id", ID))
    add_column("credentials", Column("token_id", ID))
