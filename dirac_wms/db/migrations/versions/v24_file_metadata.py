"""The metadata of catalogue files, and that which an upload gives its files."""

from sqlalchemy import Column, Index

from dirac_wms.db.migrations import add_column, create_table
from dirac_wms.db.types import ID, NAME, REAL, TEXT, WORD

revision = "24"
down_revision = "23"


def upgrade() -> None:
    create_table(
        "file_metadata",
        Column("file_id", ID, primary_key=True, autoincrement=False),
        Column("name", NAME, primary_key=True),
        Column("spelling", NAME, nullable=False),
        Column("kind", WORD, nullable=False),
        Column("whole", ID),
        Column("number", REAL),
        Column("text", NAME),
        Column("folded", NAME),
        Index("metadata_by_number", "name", "number", "file_id"),
        Index("metadata_by_text", "name", "folded", "file_id"),
        sqlite_with_rowid=False,
    )
    add_column("uploads", Column("metadata", TEXT))
