"""The Provenance DB as the first release made it."""

from sqlalchemy import Index, PrimaryKeyConstraint

from dirac_wms.db.migrations import add_counters, create_table, each
from dirac_wms.db.schema import column, key, optional
from dirac_wms.db.types import BYTES, FLAG, HASH, ID, INT, NAME, REAL, TEXT, WORD

revision = "5"
down_revision = None


def upgrade() -> None:
    create_table("counters", key("name", WORD), column("value", ID))
    create_table(
        "jobs",
        key("id", ID),
        column("kind", WORD),
        column("parent_id", ID),
        column("position", INT),
        *each(column, "owner owner_group name job_type job_group", NAME),
        optional("listed_group", NAME),
        column("submitted_at", REAL),
        *each(column, "max_failures max_losses", INT),
        column("state", WORD),
        *each(column, "minor_status application_status", TEXT),
        column("site", NAME),
        optional("exit_code", INT),
        *each(column, "attempts failures losses interruptions", INT),
        column("changes", TEXT),
        column("queue_id", ID),
        optional("due_at", REAL),
        column("watching", FLAG),
        column("updated_at", REAL),
        optional("learned", TEXT),
        Index("jobs_by_group", "listed_group", "id"),
        Index("jobs_by_owner", "parent_id", "owner", "id"),
        Index("jobs_by_parent", "parent_id", "id"),
    )
    create_table(
        "history",
        *each(column, "id job_id", ID),
        column("attempt", INT),
        column("state", WORD),
        column("minor_status", TEXT),
        column("source", WORD),
        column("time", REAL),
        PrimaryKeyConstraint("job_id", "id"),
        Index("history_by_id", "id"),
    )
    create_table(
        "attempts",
        key("job_id", ID),
        key("number", INT),
        column("secret", HASH),
        column("pilot_id", ID),
        optional("holder_id", ID),
        column("queue_id", ID),
        column("cores", INT),
        column("peek", FLAG),
        column("matched_at", REAL),
        *each(optional, "started_at closed_at", REAL),
        optional("outcome", WORD),
        optional("message", TEXT),
        optional("batch_id", NAME),
        *each(optional, "node orders parameters", TEXT),
    )
    create_table(
        "pilots",
        key("id", ID),
        column("sha256", HASH),
        column("token_id", ID),
        *each(column, "site ce", NAME),
        column("shape", TEXT),
        column("state", WORD),
        column("batch_id", NAME),
        column("node", TEXT),
        column("sequence", ID),
        column("created_at", REAL),
        optional("started_at", REAL),
        column("lease_seconds", REAL),
        *each(optional, "lease_expires_at ended_at", REAL),
        column("reason", TEXT),
        optional("unneeded", FLAG),
    )
    create_table(
        "results",
        key("job_id", ID),
        key("number", INT),
        optional("exit_code", INT),
        *each(column, "wall_seconds cpu_seconds memory_mb", REAL),
        optional("ending_signal", INT),
    )
    create_table(
        "files",
        key("job_id", ID),
        key("number", INT),
        key("kind", WORD),
        column("size", ID),
        column("sha256", HASH),
        optional("data", BYTES),
        optional("element", NAME),
        optional("path", TEXT),
    )
    create_table("descriptions", key("job_id", ID), *each(key, "section part", INT), column("data", BYTES))
    create_table(
        "progress",
        key("job_id", ID),
        column("first_id", ID),
        *each(column, "total leaves fan_in created", INT),
        column("phase", WORD),
        column("blocker", TEXT),
        column("intent", WORD),
        *each(column, "reason changes", TEXT),
        column("merged", FLAG),
        column("breaker", WORD),
        column("misfires", INT),
        optional("pace_since", REAL),
        *each(column, "pace_from ready waiting queued running suspended", INT),
        *each(column, "done outputready rescheduled held failed killed", INT),
    )
    create_table(
        "causes",
        key("job_id", ID),
        key("sha256", HASH),
        column("count", INT),
        column("message", TEXT),
        column("example_id", ID),
    )
    create_table(
        "lineage",
        key("job_id", ID),
        key("number", INT),
        key("direction", WORD),
        key("name", NAME),
        column("sha256", HASH),
        Index("lineage_by_name", "name"),
    )
    create_table(
        "families",
        key("job_id", ID),
        column("ended_at", REAL),
        column("sandboxes", WORD),
        column("position", ID),
        optional("due_at", REAL),
        Index("families_by_due", "due_at"),
        Index("families_by_end", "sandboxes", "ended_at"),
    )
    create_table(
        "usage_facts",
        key("job_id", ID),
        key("number", INT),
        *each(column, "batch longest", ID),
        *each(column, "began ended", REAL),
        *each(column, "owner owner_group site job_type", NAME),
        column("parent_id", ID),
        column("outcome", WORD),
        column("cause", NAME),
        *each(
            column, "cpu_seconds core_seconds measured_seconds wasted_seconds busy_seconds wait_seconds", REAL
        ),
        *each(column, "jobs attempts starts failures losses running", ID),
        column("memory_mb", REAL),
        Index("usage_facts_by_batch", "batch"),
        Index("usage_facts_by_end", "longest", "ended"),
    )
    create_table(
        "usage_sums",
        key("step", INT),
        key("began", ID),
        key("sha256", HASH),
        *each(column, "owner owner_group site job_type", NAME),
        column("parent_id", ID),
        column("outcome", WORD),
        column("cause", NAME),
        *each(
            column, "cpu_seconds core_seconds measured_seconds wasted_seconds busy_seconds wait_seconds", REAL
        ),
        *each(column, "jobs attempts starts failures losses running", ID),
        column("memory_mb", REAL),
    )
    add_counters(folded=0, recorded=0)
