"""The campaigns that extend a sample."""

from sqlalchemy import Column, Index

from dirac_wms.db.migrations import create_table
from dirac_wms.db.types import ID

revision = "31"
down_revision = "30"


def upgrade() -> None:
    create_table(
        "extensions",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("sample_id", ID, nullable=False),
        Index("extensions_by_sample", "sample_id"),
    )
