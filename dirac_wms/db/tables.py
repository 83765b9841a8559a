"""The Job DB's schema. A change here needs a migration.

Transactions lock in one order: pilots, existing jobs by id, claims, attempts, the job counter, the history
counter, and only then parents (their progress and their own job rows), the queues' counts and waits.
Catalogue files are locked by name, after jobs and before the counters.
"""

from typing import Any

import sqlalchemy as sa

from dirac_wms.core.states import State
from dirac_wms.db.types import BYTES, FLAG, HASH, ID, INT, NAME, REAL, TABLE_OPTIONS, TEXT, WORD

metadata = sa.MetaData()


def _table(name: str, *parts: sa.schema.SchemaItem, **options: Any) -> sa.Table:
    return sa.Table(name, metadata, *parts, **TABLE_OPTIONS, **options)


def _key(name: str, kind: sa.types.TypeEngine[Any], serial: bool = False) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=serial)


def _column(name: str, kind: sa.types.TypeEngine[Any]) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _optional(name: str, kind: sa.types.TypeEngine[Any]) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=True)


# `job` and `history` are the last ids given out. `alive` is when a server last checked the leases, in ms.
counters = _table("counters", _key("name", WORD), _column("value", ID))

tokens = _table(
    "tokens",
    _key("id", ID, serial=True),
    _column("sha256", HASH),
    _column("role", WORD),
    _column("owner", NAME),
    _column("owner_group", NAME),
    _column("sites", TEXT),
    _column("created_at", REAL),
    _optional("expires_at", REAL),
    _optional("revoked_at", REAL),
    sa.Index("tokens_by_hash", "sha256", unique=True),
    sqlite_autoincrement=True,
)

# One row for each owner and request id, by their hash. It outlives its job.
requests = _table("requests", _key("sha256", HASH), _column("content_sha256", HASH), _column("job_id", ID))

# Who has shown that they have an input archive. Its hash alone gives no right to it.
sandboxes = _table(
    "sandboxes", _key("owner", NAME), _key("sha256", HASH), _column("size", ID), _column("created_at", REAL)
)

# A submission's JDL and inputs, once for all its subjobs, and in later sections the files that patterns
# and splitting gave. Compressed, in parts that fit a MySQL packet.
descriptions = _table(
    "descriptions", _key("job_id", ID), _key("section", INT), _key("part", INT), _column("data", BYTES)
)

jobs = _table(
    "jobs",
    _key("id", ID),
    _column("kind", WORD),
    _column("parent_id", ID),  # 0 for none
    _column("position", INT),
    _column("owner", NAME),
    _column("owner_group", NAME),
    _column("name", NAME),
    _column("job_type", NAME),
    _column("job_group", NAME),
    _optional("listed_group", NAME),  # the JobGroup, unless the parent stands for this job there
    _column("submitted_at", REAL),
    _column("max_failures", INT),
    _column("max_losses", INT),
    _column("state", WORD),
    _column("minor_status", TEXT),
    _column("application_status", TEXT),
    _column("site", NAME),
    _optional("exit_code", INT),
    _column("attempts", INT),
    _column("failures", INT),
    _column("losses", INT),
    _column("interruptions", INT),
    _column("changes", TEXT),  # what `modify` asked for, as JSON
    _column("queue_id", ID),  # 0 unless Waiting or leased
    _optional("due_at", REAL),  # when the Optimizer should take it up
    _column("watching", FLAG),  # it has rows in `waits`
    _column("updated_at", REAL),
    sa.Index("jobs_by_state", "state", "queue_id", "id"),
    sa.Index("jobs_by_parent", "parent_id", "id"),
    sa.Index("jobs_by_owner", "parent_id", "owner", "id"),
    sa.Index("jobs_by_group", "listed_group", "id"),
    sa.Index("jobs_by_due", "due_at"),
)

history = _table(
    "history",
    _key("id", ID),  # from the counter, so ids follow the order of commits
    _column("job_id", ID),
    _column("attempt", INT),
    _column("state", WORD),
    _column("minor_status", TEXT),
    _column("source", WORD),
    _column("time", REAL),
    sa.Index("history_by_job", "job_id", "id"),
)

progress = _table(
    "progress",
    _key("job_id", ID),
    _column("first_id", ID),
    _column("total", INT),
    _column("leaves", INT),
    _column("fan_in", INT),
    _column("created", INT),
    _column("phase", WORD),
    _column("blocker", TEXT),
    _column("intent", WORD),
    _column("reason", TEXT),
    _column("changes", TEXT),
    _column("merged", FLAG),
    _column("breaker", WORD),
    _column("misfires", INT),
    _optional("pace_since", REAL),
    _column("pace_from", INT),
    *(_column(state.lower(), INT) for state in State),
    sa.Index("progress_by_phase", "phase"),
    sa.Index("progress_by_breaker", "breaker"),
)

# A parent's Failed subjobs, counted by their MinorStatus.
causes = _table(
    "causes",
    _key("job_id", ID),
    _key("sha256", HASH),
    _column("count", INT),
    _column("message", TEXT),
    _column("example_id", ID),
    sa.Index("causes_by_count", "job_id", "count"),
)

# A job wants another look when its subject changes: `job:ID`, a logical name, or a folder with its slash.
waits = _table(
    "waits",
    _key("subject", NAME),
    _key("job_id", ID),
    _column("due", FLAG),
    sa.Index("waits_by_job", "job_id"),
    sa.Index("waits_by_due", "due"),
)

queues = _table(
    "queues",
    _key("id", ID, serial=True),
    _column("sha256", HASH),
    _column("owner", NAME),
    _column("owner_group", NAME),
    _column("needs", TEXT),
    _column("waiting", ID),
    _column("active", ID),
    _column("occupied", FLAG),
    sa.Index("queues_by_key", "sha256", unique=True),
    sa.Index("queues_by_occupied", "occupied"),
    sqlite_autoincrement=True,
)

ces = _table("ces", _key("site", NAME), _key("name", NAME), _column("shape", TEXT), _column("seen_at", REAL))

pilots = _table(
    "pilots",
    _key("id", ID, serial=True),
    _column("sha256", HASH),  # of its token
    _column("token_id", ID),  # the agent's
    _column("site", NAME),
    _column("ce", NAME),
    _column("shape", TEXT),  # the CE's, when the pilot was made
    _column("state", WORD),
    _column("batch_id", NAME),
    _column("node", TEXT),
    _column("sequence", ID),
    _column("created_at", REAL),
    _optional("started_at", REAL),
    _column("lease_seconds", REAL),  # 0 for the server's setting
    _optional("lease_expires_at", REAL),  # shared by all its open attempts
    _optional("ended_at", REAL),
    _column("reason", TEXT),
    sa.Index("pilots_by_hash", "sha256", unique=True),
    sa.Index("pilots_by_lease", "lease_expires_at"),
    sa.Index("pilots_by_state", "state", "site", "ce"),
    sqlite_autoincrement=True,
)

attempts = _table(
    "attempts",
    _key("job_id", ID),
    _key("number", INT),
    _column("secret", HASH),
    _column("pilot_id", ID),
    _optional("holder_id", ID),  # the pilot, while the attempt is open
    _column("queue_id", ID),
    _column("cores", INT),
    _column("peek", FLAG),  # somebody waits for its logs
    _column("matched_at", REAL),
    _optional("started_at", REAL),
    _optional("closed_at", REAL),
    _optional("outcome", WORD),
    _optional("message", TEXT),
    _optional("batch_id", NAME),  # in direct mode, where these two aren't the pilot's
    _optional("node", TEXT),
    sa.Index("attempts_by_holder", "holder_id"),
)

# What the pilot measured. The key keeps it once, whether the attempt was accepted or stale.
results = _table(
    "results",
    _key("job_id", ID),
    _key("number", INT),
    _optional("exit_code", INT),
    _column("wall_seconds", REAL),
    _column("cpu_seconds", REAL),
    _column("memory_mb", REAL),
)

# An attempt's logs and output archive. Small ones are in `data`, and the rest in the sandbox store,
# except for output that stays on a site's storage element for a merge.
files = _table(
    "files",
    _key("job_id", ID),
    _key("number", INT),
    _key("kind", WORD),
    _column("size", ID),
    _column("sha256", HASH),
    _optional("data", BYTES),
    _optional("element", NAME),
    _optional("path", TEXT),
)

# The end of a running payload's logs, as of the last time that somebody asked.
peeks = _table("peeks", _key("job_id", ID), _key("number", INT), _key("kind", WORD), _column("data", BYTES))

sites = _table("sites", _key("name", NAME), _column("state", WORD), _column("reason", TEXT))

# What the servers sign their own tickets with.
signing_keys = _table("signing_keys", _key("name", WORD), _column("value", HASH))

catalogue = _table(
    "catalogue",
    _key("id", ID, serial=True),
    _column("name", NAME),
    _column("owner", NAME),
    _column("owner_group", NAME),
    _column("size", ID),
    _column("sha256", HASH),
    _column("job_id", ID),  # the job and attempt that made it, or 0
    _column("attempt", INT),
    _column("created_at", REAL),
    sa.Index("catalogue_by_name", "name", unique=True),
    sa.Index("catalogue_by_job", "job_id"),
    sqlite_autoincrement=True,
)

replicas = _table(
    "replicas",
    _key("file_id", ID),
    _key("element", NAME),
    _column("path", TEXT),
    _column("managed", FLAG),  # we wrote it, so we may delete it
    _column("state", WORD),
    sa.Index("replicas_by_state", "state"),
)

lineage = _table(
    "lineage",
    _key("job_id", ID),
    _key("number", INT),
    _key("direction", WORD),
    _key("name", NAME),
    _column("sha256", HASH),
)

# Replicas that are wanted.
copies = _table(
    "copies",
    _key("file_id", ID),
    _key("element", NAME),
    _column("tries", INT),
    _column("error", TEXT),
    _optional("due_at", REAL),  # none once it has been given up
    sa.Index("copies_by_due", "due_at"),
)

# Paths on storage elements that nothing refers to. One is listed before it is written, and struck off in the
# transaction that publishes it, so that no crash leaves a stray file for ever.
loose_files = _table(
    "loose_files",
    _key("id", ID, serial=True),
    _column("element", NAME),
    _column("path", TEXT),
    _column("job_id", ID),  # the attempt that may still publish it, or 0
    _column("number", INT),
    _column("plan", TEXT),  # what it is to become, as JSON
    _column("due_at", REAL),  # when to delete it
    sa.Index("loose_files_by_job", "job_id"),
    sa.Index("loose_files_by_due", "due_at"),
    sqlite_autoincrement=True,
)
