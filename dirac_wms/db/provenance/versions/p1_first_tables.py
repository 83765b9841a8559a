"""The first tables."""

from typing import Any

from sqlalchemy import Column, Index, PrimaryKeyConstraint
from sqlalchemy.types import TypeEngine

from dirac_wms.db.migrations import add_counters, create_table
from dirac_wms.db.types import BYTES, FLAG, HASH, ID, INT, NAME, REAL, TEXT, WORD

revision = "1"
down_revision = None


def _create(
    name: str, keys: str, optional: str, columns: dict[str, TypeEngine[Any]], *indexes: Index
) -> None:
    made = (
        Column(column, kind, nullable=column in optional.split(), autoincrement=False)
        for column, kind in columns.items()
    )
    create_table(name, *made, PrimaryKeyConstraint(*keys.split()), *indexes)


def upgrade() -> None:
    _create("counters", "name", "", {"name": WORD, "value": ID})
    _create(
        "jobs",
        "id",
        "listed_group exit_code due_at learned",
        {
            "id": ID,
            "kind": WORD,
            "parent_id": ID,
            "position": INT,
            "owner": NAME,
            "owner_group": NAME,
            "name": NAME,
            "job_type": NAME,
            "job_group": NAME,
            "listed_group": NAME,
            "submitted_at": REAL,
            "max_failures": INT,
            "max_losses": INT,
            "state": WORD,
            "minor_status": TEXT,
            "application_status": TEXT,
            "site": NAME,
            "exit_code": INT,
            "attempts": INT,
            "failures": INT,
            "losses": INT,
            "interruptions": INT,
            "changes": TEXT,
            "queue_id": ID,
            "due_at": REAL,
            "watching": FLAG,
            "updated_at": REAL,
            "learned": TEXT,
        },
        Index("jobs_by_group", "listed_group", "id"),
        Index("jobs_by_owner", "parent_id", "owner", "id"),
        Index("jobs_by_parent", "parent_id", "id"),
    )
    _create(
        "history",
        "job_id id",
        "",
        {
            "id": ID,
            "job_id": ID,
            "attempt": INT,
            "state": WORD,
            "minor_status": TEXT,
            "source": WORD,
            "time": REAL,
        },
    )
    _create(
        "attempts",
        "job_id number",
        "holder_id started_at closed_at outcome message batch_id node orders parameters",
        {
            "job_id": ID,
            "number": INT,
            "secret": HASH,
            "pilot_id": ID,
            "holder_id": ID,
            "queue_id": ID,
            "cores": INT,
            "peek": FLAG,
            "matched_at": REAL,
            "started_at": REAL,
            "closed_at": REAL,
            "outcome": WORD,
            "message": TEXT,
            "batch_id": NAME,
            "node": TEXT,
            "orders": TEXT,
            "parameters": TEXT,
        },
    )
    _create(
        "pilots",
        "id",
        "started_at lease_expires_at ended_at",
        {
            "id": ID,
            "sha256": HASH,
            "token_id": ID,
            "site": NAME,
            "ce": NAME,
            "shape": TEXT,
            "state": WORD,
            "batch_id": NAME,
            "node": TEXT,
            "sequence": ID,
            "created_at": REAL,
            "started_at": REAL,
            "lease_seconds": REAL,
            "lease_expires_at": REAL,
            "ended_at": REAL,
            "reason": TEXT,
        },
    )
    _create(
        "results",
        "job_id number",
        "exit_code",
        {
            "job_id": ID,
            "number": INT,
            "exit_code": INT,
            "wall_seconds": REAL,
            "cpu_seconds": REAL,
            "memory_mb": REAL,
        },
    )
    _create(
        "files",
        "job_id number kind",
        "data element path",
        {
            "job_id": ID,
            "number": INT,
            "kind": WORD,
            "size": ID,
            "sha256": HASH,
            "data": BYTES,
            "element": NAME,
            "path": TEXT,
        },
    )
    _create(
        "descriptions", "job_id section part", "", {"job_id": ID, "section": INT, "part": INT, "data": BYTES}
    )
    _create(
        "progress",
        "job_id",
        "pace_since",
        {
            "job_id": ID,
            "first_id": ID,
            "total": INT,
            "leaves": INT,
            "fan_in": INT,
            "created": INT,
            "phase": WORD,
            "blocker": TEXT,
            "intent": WORD,
            "reason": TEXT,
            "changes": TEXT,
            "merged": FLAG,
            "breaker": WORD,
            "misfires": INT,
            "pace_since": REAL,
            "pace_from": INT,
            "ready": INT,
            "waiting": INT,
            "queued": INT,
            "running": INT,
            "suspended": INT,
            "done": INT,
            "outputready": INT,
            "rescheduled": INT,
            "held": INT,
            "failed": INT,
            "killed": INT,
        },
    )
    _create(
        "causes",
        "job_id sha256",
        "",
        {"job_id": ID, "sha256": HASH, "count": INT, "message": TEXT, "example_id": ID},
    )
    _create(
        "lineage",
        "job_id number direction name",
        "",
        {"job_id": ID, "number": INT, "direction": WORD, "name": NAME, "sha256": HASH},
        Index("lineage_by_name", "name"),
    )
    _create(
        "families",
        "job_id",
        "due_at",
        {"job_id": ID, "ended_at": REAL, "sandboxes": WORD, "position": ID, "due_at": REAL},
        Index("families_by_due", "due_at"),
        Index("families_by_end", "sandboxes", "ended_at"),
    )
    add_counters(recorded=0)
