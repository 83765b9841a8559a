"""The groups that sign-on can give, whose folders in the catalogue are theirs before anybody has come."""

from sqlalchemy import Column

from dirac_wms.db.migrations import create_table
from dirac_wms.db.types import NAME

revision = "22"
down_revision = "21"


def upgrade() -> None:
    create_table("sign_on_groups", Column("name", NAME, primary_key=True))
