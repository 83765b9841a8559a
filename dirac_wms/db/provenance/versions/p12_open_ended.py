"""The files of an open-ended campaign, counted by state."""

from sqlalchemy import Column

from dirac_wms.db.migrations import add_column
from dirac_wms.db.types import INT, WORD

revision = "12"
down_revision = "11"


def upgrade() -> None:
    for name in ("taken", "done", "failed", "waiting", "refused"):
        add_column("progress", Column(f"files_{name}", INT))
    add_column("progress", Column("closing", WORD))
