"""The first tables."""

from alembic import op
from sqlalchemy import Column, Index

from dirac_wms.db.migrations import create_table
from dirac_wms.db.types import BYTES, FLAG, HASH, ID, INT, NAME, REAL, TEXT, WORD

revision = "1"
down_revision = None


def upgrade() -> None:
    counters = create_table(
        "counters",
        Column("name", WORD, primary_key=True, autoincrement=False),
        Column("value", ID, nullable=False),
    )
    create_table(
        "tokens",
        Column("id", ID, primary_key=True, autoincrement=True),
        Column("sha256", HASH, nullable=False),
        Column("role", WORD, nullable=False),
        Column("owner", NAME, nullable=False),
        Column("owner_group", NAME, nullable=False),
        Column("sites", TEXT, nullable=False),
        Column("created_at", REAL, nullable=False),
        Column("expires_at", REAL, nullable=True),
        Column("revoked_at", REAL, nullable=True),
        Index("tokens_by_hash", "sha256", unique=True),
        sqlite_autoincrement=True,
    )
    create_table(
        "requests",
        Column("sha256", HASH, primary_key=True, autoincrement=False),
        Column("content_sha256", HASH, nullable=False),
        Column("job_id", ID, nullable=False),
    )
    create_table(
        "sandboxes",
        Column("owner", NAME, primary_key=True, autoincrement=False),
        Column("sha256", HASH, primary_key=True, autoincrement=False),
        Column("size", ID, nullable=False),
        Column("created_at", REAL, nullable=False),
    )
    create_table(
        "descriptions",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("section", INT, primary_key=True, autoincrement=False),
        Column("part", INT, primary_key=True, autoincrement=False),
        Column("data", BYTES, nullable=False),
    )
    create_table(
        "jobs",
        Column("id", ID, primary_key=True, autoincrement=False),
        Column("kind", WORD, nullable=False),
        Column("parent_id", ID, nullable=False),
        Column("position", INT, nullable=False),
        Column("owner", NAME, nullable=False),
        Column("owner_group", NAME, nullable=False),
        Column("name", NAME, nullable=False),
        Column("job_type", NAME, nullable=False),
        Column("job_group", NAME, nullable=False),
        Column("listed_group", NAME, nullable=True),
        Column("submitted_at", REAL, nullable=False),
        Column("max_failures", INT, nullable=False),
        Column("max_losses", INT, nullable=False),
        Column("state", WORD, nullable=False),
        Column("minor_status", TEXT, nullable=False),
        Column("application_status", TEXT, nullable=False),
        Column("site", NAME, nullable=False),
        Column("exit_code", INT, nullable=True),
        Column("attempts", INT, nullable=False),
        Column("failures", INT, nullable=False),
        Column("losses", INT, nullable=False),
        Column("interruptions", INT, nullable=False),
        Column("changes", TEXT, nullable=False),
        Column("queue_id", ID, nullable=False),
        Column("due_at", REAL, nullable=True),
        Column("watching", FLAG, nullable=False),
        Column("updated_at", REAL, nullable=False),
        Index("jobs_by_due", "due_at"),
        Index("jobs_by_group", "listed_group", "id"),
        Index("jobs_by_owner", "parent_id", "owner", "id"),
        Index("jobs_by_parent", "parent_id", "id"),
        Index("jobs_by_state", "state", "queue_id", "id"),
    )
    create_table(
        "history",
        Column("id", ID, primary_key=True, autoincrement=False),
        Column("job_id", ID, nullable=False),
        Column("attempt", INT, nullable=False),
        Column("state", WORD, nullable=False),
        Column("minor_status", TEXT, nullable=False),
        Column("source", WORD, nullable=False),
        Column("time", REAL, nullable=False),
        Index("history_by_job", "job_id", "id"),
    )
    create_table(
        "progress",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("first_id", ID, nullable=False),
        Column("total", INT, nullable=False),
        Column("leaves", INT, nullable=False),
        Column("fan_in", INT, nullable=False),
        Column("created", INT, nullable=False),
        Column("phase", WORD, nullable=False),
        Column("blocker", TEXT, nullable=False),
        Column("intent", WORD, nullable=False),
        Column("reason", TEXT, nullable=False),
        Column("changes", TEXT, nullable=False),
        Column("merged", FLAG, nullable=False),
        Column("breaker", WORD, nullable=False),
        Column("misfires", INT, nullable=False),
        Column("pace_since", REAL, nullable=True),
        Column("pace_from", INT, nullable=False),
        Column("ready", INT, nullable=False),
        Column("waiting", INT, nullable=False),
        Column("queued", INT, nullable=False),
        Column("running", INT, nullable=False),
        Column("suspended", INT, nullable=False),
        Column("done", INT, nullable=False),
        Column("outputready", INT, nullable=False),
        Column("rescheduled", INT, nullable=False),
        Column("held", INT, nullable=False),
        Column("failed", INT, nullable=False),
        Column("killed", INT, nullable=False),
        Index("progress_by_breaker", "breaker"),
        Index("progress_by_phase", "phase"),
    )
    create_table(
        "causes",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("sha256", HASH, primary_key=True, autoincrement=False),
        Column("count", INT, nullable=False),
        Column("message", TEXT, nullable=False),
        Column("example_id", ID, nullable=False),
        Index("causes_by_count", "job_id", "count"),
    )
    create_table(
        "waits",
        Column("subject", NAME, primary_key=True, autoincrement=False),
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("due", FLAG, nullable=False),
        Index("waits_by_due", "due"),
        Index("waits_by_job", "job_id"),
    )
    create_table(
        "queues",
        Column("id", ID, primary_key=True, autoincrement=True),
        Column("sha256", HASH, nullable=False),
        Column("owner", NAME, nullable=False),
        Column("owner_group", NAME, nullable=False),
        Column("needs", TEXT, nullable=False),
        Column("waiting", ID, nullable=False),
        Column("active", ID, nullable=False),
        Column("occupied", FLAG, nullable=False),
        Index("queues_by_key", "sha256", unique=True),
        Index("queues_by_occupied", "occupied"),
        sqlite_autoincrement=True,
    )
    create_table(
        "ces",
        Column("site", NAME, primary_key=True, autoincrement=False),
        Column("name", NAME, primary_key=True, autoincrement=False),
        Column("shape", TEXT, nullable=False),
        Column("seen_at", REAL, nullable=False),
    )
    create_table(
        "pilots",
        Column("id", ID, primary_key=True, autoincrement=True),
        Column("sha256", HASH, nullable=False),
        Column("token_id", ID, nullable=False),
        Column("site", NAME, nullable=False),
        Column("ce", NAME, nullable=False),
        Column("shape", TEXT, nullable=False),
        Column("state", WORD, nullable=False),
        Column("batch_id", NAME, nullable=False),
        Column("node", TEXT, nullable=False),
        Column("sequence", ID, nullable=False),
        Column("created_at", REAL, nullable=False),
        Column("started_at", REAL, nullable=True),
        Column("lease_seconds", REAL, nullable=False),
        Column("lease_expires_at", REAL, nullable=True),
        Column("ended_at", REAL, nullable=True),
        Column("reason", TEXT, nullable=False),
        Index("pilots_by_hash", "sha256", unique=True),
        Index("pilots_by_lease", "lease_expires_at"),
        Index("pilots_by_state", "state", "site", "ce"),
        sqlite_autoincrement=True,
    )
    create_table(
        "attempts",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("number", INT, primary_key=True, autoincrement=False),
        Column("secret", HASH, nullable=False),
        Column("pilot_id", ID, nullable=False),
        Column("holder_id", ID, nullable=True),
        Column("queue_id", ID, nullable=False),
        Column("cores", INT, nullable=False),
        Column("peek", FLAG, nullable=False),
        Column("matched_at", REAL, nullable=False),
        Column("started_at", REAL, nullable=True),
        Column("closed_at", REAL, nullable=True),
        Column("outcome", WORD, nullable=True),
        Column("message", TEXT, nullable=True),
        Column("batch_id", NAME, nullable=True),
        Column("node", TEXT, nullable=True),
        Index("attempts_by_holder", "holder_id"),
    )
    create_table(
        "results",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("number", INT, primary_key=True, autoincrement=False),
        Column("exit_code", INT, nullable=True),
        Column("wall_seconds", REAL, nullable=False),
        Column("cpu_seconds", REAL, nullable=False),
        Column("memory_mb", REAL, nullable=False),
    )
    create_table(
        "files",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("number", INT, primary_key=True, autoincrement=False),
        Column("kind", WORD, primary_key=True, autoincrement=False),
        Column("size", ID, nullable=False),
        Column("sha256", HASH, nullable=False),
        Column("data", BYTES, nullable=True),
        Column("element", NAME, nullable=True),
        Column("path", TEXT, nullable=True),
    )
    create_table(
        "peeks",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("number", INT, primary_key=True, autoincrement=False),
        Column("kind", WORD, primary_key=True, autoincrement=False),
        Column("data", BYTES, nullable=False),
    )
    create_table(
        "sites",
        Column("name", NAME, primary_key=True, autoincrement=False),
        Column("state", WORD, nullable=False),
        Column("reason", TEXT, nullable=False),
    )
    create_table(
        "signing_keys",
        Column("name", WORD, primary_key=True, autoincrement=False),
        Column("value", HASH, nullable=False),
    )
    create_table(
        "catalogue",
        Column("id", ID, primary_key=True, autoincrement=True),
        Column("name", NAME, nullable=False),
        Column("owner", NAME, nullable=False),
        Column("owner_group", NAME, nullable=False),
        Column("size", ID, nullable=False),
        Column("sha256", HASH, nullable=False),
        Column("job_id", ID, nullable=False),
        Column("attempt", INT, nullable=False),
        Column("created_at", REAL, nullable=False),
        Index("catalogue_by_job", "job_id"),
        Index("catalogue_by_name", "name", unique=True),
        sqlite_autoincrement=True,
    )
    create_table(
        "replicas",
        Column("file_id", ID, primary_key=True, autoincrement=False),
        Column("element", NAME, primary_key=True, autoincrement=False),
        Column("path", TEXT, nullable=False),
        Column("managed", FLAG, nullable=False),
        Column("state", WORD, nullable=False),
        Index("replicas_by_state", "state"),
    )
    create_table(
        "lineage",
        Column("job_id", ID, primary_key=True, autoincrement=False),
        Column("number", INT, primary_key=True, autoincrement=False),
        Column("direction", WORD, primary_key=True, autoincrement=False),
        Column("name", NAME, primary_key=True, autoincrement=False),
        Column("sha256", HASH, nullable=False),
    )
    create_table(
        "copies",
        Column("file_id", ID, primary_key=True, autoincrement=False),
        Column("element", NAME, primary_key=True, autoincrement=False),
        Column("tries", INT, nullable=False),
        Column("error", TEXT, nullable=False),
        Column("due_at", REAL, nullable=True),
        Index("copies_by_due", "due_at"),
    )
    create_table(
        "loose_files",
        Column("id", ID, primary_key=True, autoincrement=True),
        Column("element", NAME, nullable=False),
        Column("path", TEXT, nullable=False),
        Column("job_id", ID, nullable=False),
        Column("number", INT, nullable=False),
        Column("plan", TEXT, nullable=False),
        Column("due_at", REAL, nullable=False),
        Index("loose_files_by_due", "due_at"),
        Index("loose_files_by_job", "job_id"),
        sqlite_autoincrement=True,
    )
    if not op.get_bind().execute(counters.select()).first():
        op.bulk_insert(counters, [{"name": name, "value": 0} for name in ("job", "history", "alive")])
