"""The tables of accounting."""

from typing import Any

from sqlalchemy import Column, Index, PrimaryKeyConstraint

from dirac_wms.db.migrations import add_counters, create_table
from dirac_wms.db.schema import column
from dirac_wms.db.types import HASH, ID, INT, NAME, REAL, WORD

revision = "2"
down_revision = "1"

_KINDS: dict[str, Any] = {
    "owner owner_group site job_type": NAME,
    "parent_id": ID,
    "outcome": WORD,
    "cause": NAME,
    "cpu_seconds core_seconds measured_seconds wasted_seconds busy_seconds wait_seconds": REAL,
    "jobs attempts starts failures losses running": ID,
    "memory_mb": REAL,
}


def _columns(kinds: dict[str, Any]) -> list[Column[Any]]:
    return [column(name, kind) for names, kind in (kinds | _KINDS).items() for name in names.split()]


def upgrade() -> None:
    create_table(
        "usage_facts",
        *_columns({"job_id": ID, "number": INT, "batch longest": ID, "began ended": REAL}),
        PrimaryKeyConstraint("job_id", "number"),
        Index("usage_facts_by_batch", "batch"),
        Index("usage_facts_by_end", "longest", "ended"),
    )
    create_table(
        "usage_sums",
        *_columns({"step": INT, "began": ID, "sha256": HASH}),
        PrimaryKeyConstraint("step", "began", "sha256"),
    )
    add_counters(folded=0)
