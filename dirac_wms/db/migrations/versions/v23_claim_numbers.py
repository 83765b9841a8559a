"""The order in which output names were claimed."""

from alembic import op
from sqlalchemy import Column, inspect

from dirac_wms.db.migrations import add_column, add_counters
from dirac_wms.db.types import ID

revision = "23"
down_revision = "22"


def upgrade() -> None:
    add_column("output_claims", Column("number", ID))
    if "claims_by_number" not in {
        each["name"] for each in inspect(op.get_bind()).get_indexes("output_claims")
    }:
        op.create_index("claims_by_number", "output_claims", ["number"])
    add_counters(claims=0)
