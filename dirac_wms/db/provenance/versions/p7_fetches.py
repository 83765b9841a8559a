"""Output expires job by job, and what is kept is counted."""

from alembic import op
from sqlalchemy import Column, Index

from dirac_wms.db.migrations import create_table
from dirac_wms.db.types import ID, NAME

revision = "7"
down_revision = "6"

_ROOT = "CASE WHEN jobs.parent_id = 0 THEN jobs.id ELSE jobs.parent_id END"
_FILES = f"FROM files JOIN jobs ON jobs.id = files.job_id LEFT JOIN families ON families.job_id = {_ROOT}"
# A family that is still being copied has no row in `families`.
_KEPT = f"{_FILES} WHERE COALESCE(families.sandboxes, 'kept') = 'kept' AND files.size > 0"
_FILLINGS = {
    "expiries": f"SELECT DISTINCT jobs.id {_FILES} WHERE families.sandboxes = 'clearing'",
    "kept_output": f"SELECT {_ROOT}, jobs.owner, SUM(files.size) {_KEPT} GROUP BY 1, 2",
    "kept_usage": f"SELECT jobs.owner, COUNT(*), SUM(files.size) {_KEPT} "
    "AND (files.data IS NOT NULL OR files.element IS NOT NULL) GROUP BY 1",
}


def upgrade() -> None:
    create_table("expiries", Column("job_id", ID, primary_key=True, autoincrement=False))
    create_table(
        "kept_output",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("owner", NAME, nullable=False),
        Column("size", ID, nullable=False),
        Index("kept_output_by_size", "owner", "size"),
    )
    create_table(
        "kept_usage",
        Column("owner", NAME, primary_key=True),
        Column("files", ID, nullable=False),
        Column("size", ID, nullable=False),
    )
    for table, rows in _FILLINGS.items():
        op.execute(f"DELETE FROM {table}")
        op.execute(f"INSERT INTO {table} {rows}")
