"""The Job DB as the first release made it."""

from sqlalchemy import Index

from dirac_wms.db.migrations import add_counters, create_table, each
from dirac_wms.db.schema import column, key, optional
from dirac_wms.db.types import BYTES, FLAG, HASH, ID, INT, NAME, REAL, TEXT, WORD

revision = "14"
down_revision = None


def upgrade() -> None:
    create_table("counters", key("name", WORD), column("value", ID))
    create_table(
        "tokens",
        key("id", ID, serial=True),
        column("sha256", HASH),
        column("role", WORD),
        *each(column, "owner owner_group", NAME),
        column("sites", TEXT),
        column("created_at", REAL),
        *each(optional, "expires_at revoked_at", REAL),
        Index("tokens_by_hash", "sha256", unique=True),
        sqlite_autoincrement=True,
    )
    create_table("requests", key("sha256", HASH), column("content_sha256", HASH), column("job_id", ID))
    create_table(
        "sandboxes", key("owner", NAME), key("sha256", HASH), column("size", ID), column("created_at", REAL)
    )
    create_table("descriptions", key("job_id", ID), *each(key, "section part", INT), column("data", BYTES))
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
        Index("jobs_by_due", "due_at"),
        Index("jobs_by_group", "listed_group", "id"),
        Index("jobs_by_owner", "parent_id", "owner", "id"),
        Index("jobs_by_parent", "parent_id", "id"),
        Index("jobs_by_state", "state", "queue_id", "id"),
    )
    create_table(
        "history",
        key("id", ID),
        column("job_id", ID),
        column("attempt", INT),
        column("state", WORD),
        column("minor_status", TEXT),
        column("source", WORD),
        column("time", REAL),
        Index("history_by_job", "job_id", "id"),
    )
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
        Index("progress_by_breaker", "breaker"),
        Index("progress_by_phase", "phase"),
    )
    create_table(
        "causes",
        key("job_id", ID),
        key("sha256", HASH),
        column("count", INT),
        column("message", TEXT),
        column("example_id", ID),
        Index("causes_by_count", "job_id", "count"),
    )
    create_table(
        "waits",
        key("subject", NAME),
        key("job_id", ID),
        column("due", FLAG),
        Index("waits_by_due", "due"),
        Index("waits_by_job", "job_id"),
    )
    create_table(
        "queues",
        key("id", ID, serial=True),
        column("sha256", HASH),
        *each(column, "owner owner_group", NAME),
        column("needs", TEXT),
        *each(column, "waiting active", ID),
        column("occupied", FLAG),
        Index("queues_by_key", "sha256", unique=True),
        Index("queues_by_occupied", "occupied"),
        sqlite_autoincrement=True,
    )
    create_table("ces", *each(key, "site name", NAME), column("shape", TEXT), column("seen_at", REAL))
    create_table(
        "pilots",
        key("id", ID, serial=True),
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
        Index("pilots_by_hash", "sha256", unique=True),
        Index("pilots_by_lease", "lease_expires_at"),
        Index("pilots_by_state", "state", "site", "ce"),
        sqlite_autoincrement=True,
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
        Index("attempts_by_holder", "holder_id"),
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
    create_table("peeks", key("job_id", ID), key("number", INT), key("kind", WORD), column("data", BYTES))
    create_table("sites", key("name", NAME), column("state", WORD), column("reason", TEXT))
    create_table("signing_keys", key("name", WORD), column("value", HASH))
    create_table(
        "catalogue",
        key("id", ID, serial=True),
        *each(column, "name owner owner_group", NAME),
        column("size", ID),
        column("sha256", HASH),
        column("job_id", ID),
        column("attempt", INT),
        column("created_at", REAL),
        Index("catalogue_by_job", "job_id"),
        Index("catalogue_by_name", "name", unique=True),
        sqlite_autoincrement=True,
    )
    create_table(
        "replicas",
        key("file_id", ID),
        key("element", NAME),
        column("path", TEXT),
        column("managed", FLAG),
        column("state", WORD),
        Index("replicas_by_state", "state"),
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
        "copies",
        key("file_id", ID),
        key("element", NAME),
        column("tries", INT),
        column("error", TEXT),
        optional("due_at", REAL),
        Index("copies_by_due", "due_at"),
    )
    create_table(
        "loose_files",
        key("id", ID, serial=True),
        column("element", NAME),
        column("path", TEXT),
        column("job_id", ID),
        column("number", INT),
        column("plan", TEXT),
        column("due_at", REAL),
        Index("loose_files_by_due", "due_at"),
        Index("loose_files_by_job", "job_id"),
        sqlite_autoincrement=True,
    )
    create_table(
        "policies",
        key("scope", WORD),
        *each(key, "subject ce", NAME),
        key("name", WORD),
        column("value", TEXT),
    )
    create_table("policy_names", key("position", INT), column("name", NAME))
    create_table(
        "quarantines",
        key("node", NAME),
        *each(column, "since probe_at", REAL),
        column("probes", INT),
        column("reason", TEXT),
    )
    create_table(
        "strikes",
        key("job_id", ID),
        key("number", INT),
        column("node", NAME),
        column("outcome", WORD),
        column("message", TEXT),
        *each(column, "seconds time", REAL),
        column("refunded", FLAG),
        Index("strikes_by_node", "node", "time"),
    )
    create_table(
        "lessons",
        key("job_id", ID),
        key("resource", WORD),
        key("asked", ID),
        column("raised", ID),
        column("taught", INT),
        column("pending", FLAG),
        Index("lessons_by_pending", "pending"),
    )
    create_table("pilot_files", key("sha256", HASH), column("size", ID), column("used_at", REAL))
    create_table("pilot_file_parts", key("sha256", HASH), key("part", INT), column("data", BYTES))
    create_table(
        "pilot_sets",
        key("site", NAME),
        column("sha256", HASH),
        column("manifest", TEXT),
        column("published_by", NAME),
        column("published_at", REAL),
    )
    create_table(
        "pilot_logs",
        key("pilot_id", ID),
        column("data", BYTES),
        column("saved_at", REAL),
        Index("pilot_logs_by_age", "saved_at"),
    )
    create_table(
        "log_windows",
        key("id", ID),
        column("job_id", ID),
        column("number", INT),
        column("stream", WORD),
        *each(column, "start filled_to", ID),
        column("expires_at", REAL),
        Index("log_windows_by_job", "job_id"),
    )
    create_table("log_chunks", *each(key, "window_id ends_at", ID), column("data", BYTES))
    create_table(
        "check_ins",
        key("parent_id", ID),
        key("barrier", NAME),
        key("job_id", ID),
        column("number", INT),
        column("message", TEXT),
        Index("check_ins_by_job", "job_id"),
    )
    create_table(
        "credentials",
        key("owner", NAME),
        key("kind", WORD),
        column("version", HASH),
        column("sealed", BYTES),
        column("delegated_at", REAL),
        optional("expires_at", REAL),
    )
    create_table("weights", *each(key, "owner_group owner", NAME), column("weight", REAL))
    create_table(
        "limits",
        key("id", ID, serial=True),
        *each(column, "owner_group owner site job_type", NAME),
        *each(optional, "max_jobs max_cores", ID),
        Index("limits_by_site", "site"),
        sqlite_autoincrement=True,
    )
    create_table(
        "core_use",
        *each(key, "owner_group owner", NAME),
        column("cores", ID),
        *each(column, "core_seconds at", REAL),
    )
    create_table("site_loads", key("queue_id", ID), key("site", NAME), column("jobs", ID))
    create_table(
        "queue_changes",
        key("queue_id", ID),
        column("version", ID),
        Index("queue_changes_by_version", "version"),
    )
    create_table("reservations", key("pilot_id", ID), column("queue_id", ID), column("since", REAL))
    create_table("queue_lookups", key("queue_id", ID), column("at", REAL))
    create_table(
        "endings",
        key("job_id", ID),
        *each(optional, "lifetime ended_at due_at", REAL),
        column("purge", FLAG),
        Index("endings_by_due", "due_at", "ended_at"),
    )
    create_table(
        "departures",
        key("job_id", ID),
        column("first_id", ID),
        *each(column, "size copied planned cleared", INT),
        column("purge", FLAG),
    )
    create_table("archived_groups", key("bucket", INT))
    create_table(
        "dependencies",
        *each(key, "job_id needed_id", ID),
        optional("state", WORD),
        Index("dependencies_by_need", "needed_id"),
    )
    create_table(
        "deadlines",
        key("job_id", ID),
        column("due_at", REAL),
        column("attribute", WORD),
        column("position", INT),
        Index("deadlines_by_due", "due_at"),
    )
    create_table(
        "stored",
        key("id", ID, serial=True),
        column("sha256", HASH),
        optional("due_at", REAL),
        column("doomed", FLAG),
        Index("stored_by_due", "due_at"),
        Index("stored_by_hash", "sha256", unique=True),
        sqlite_autoincrement=True,
    )
    create_table(
        "holds",
        key("sha256", HASH),
        key("owner", NAME),
        key("job_id", ID),
        key("is_input", FLAG),
        column("size", ID),
        optional("due_at", REAL),
        Index("holds_by_due", "due_at"),
        Index("holds_by_job", "job_id"),
    )
    create_table("sandbox_usage", key("owner", NAME), *each(column, "files size", ID))
    create_table(
        "audit",
        key("id", ID, serial=True),
        column("time", REAL),
        column("owner", NAME),
        column("role", WORD),
        column("token_id", ID),
        column("action", NAME),
        column("arguments", TEXT),
        column("outcome", WORD),
        column("result", TEXT),
        Index("audit_by_action", "action", "id"),
        Index("audit_by_owner", "owner", "id"),
        sqlite_autoincrement=True,
    )
    create_table(
        "notices",
        key("job_id", ID),
        *each(column, "owner address", NAME),
        column("stage", WORD),
        *each(optional, "ended_at due_at", REAL),
        Index("notices_by_due", "stage", "due_at"),
        Index("notices_by_owner", "owner", "stage"),
    )
    create_table(
        "servers",
        key("id", HASH),
        *each(column, "place url services setup", TEXT),
        column("started_at", REAL),
        optional("expires_at", REAL),
        column("bulletin", ID),
        optional("delay_seconds", REAL),
    )
    create_table("duty_holders", key("duty", NAME), column("server_id", HASH))
    create_table("bulletins", key("server_id", HASH), key("number", ID), column("news", TEXT))
    create_table(
        "portal_sessions",
        key("sha256", HASH),
        column("token_id", ID),
        column("role", WORD),
        *each(column, "owner owner_group", NAME),
        *each(column, "sites rights", TEXT),
        *each(column, "created_at expires_at", REAL),
        optional("token_expires_at", REAL),
        Index("portal_sessions_by_expiry", "expires_at"),
        Index("portal_sessions_by_owner", "owner"),
    )
    create_table("job_blocks", key("block", ID), column("marks", TEXT))
    create_table(
        "block_labels", key("block", ID), *each(column, "earliest latest", REAL), column("names", TEXT)
    )
    create_table("job_samples", key("step", INT), key("slot", ID), key("owner", NAME), column("data", TEXT))
    create_table("sum_editions", key("made", ID), column("archived", ID), column("due_at", REAL))
    create_table(
        "live_sums",
        key("made", ID),
        key("kind", WORD),
        key("step", INT),
        key("began", ID),
        key("number", INT),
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
    create_table("cutoffs", key("job_id", ID), column("due_at", REAL), Index("cutoffs_by_due", "due_at"))
    create_table("marks", key("mark", HASH), key("job_id", ID), column("claimant", HASH))
    add_counters(
        alive=0,
        archived=0,
        archived_id=0,
        history=0,
        job=0,
        marked=0,
        noted=0,
        policy=0,
        servers=0,
        unlisted=0,
    )
