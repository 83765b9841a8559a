"""The Job DB's main tables. A change here, or in a module beside this one, needs a migration.

Transactions lock in one order: pilots, existing jobs by id, claims, attempts, the job counter, the history
counter, and only then parents (their progress and their own job rows), the queues' counts and waits.
Catalogue files are locked by name, after jobs and before the counters. With limits in force, matching takes
the history counter before its claims, which never wait for a lock.
"""

import sqlalchemy as sa

from dirac_wms.core.states import State
from dirac_wms.db.schema import column, key, optional, table
from dirac_wms.db.types import BYTES, FLAG, HASH, ID, INT, NAME, REAL, TEXT, WORD

# `job` and `history` are the last ids given out. `alive` is when a server last checked the leases, in ms.
counters = table("counters", key("name", WORD), column("value", ID))

tokens = table(
    "tokens",
    key("id", ID, serial=True),
    column("sha256", HASH),
    column("role", WORD),
    column("owner", NAME),
    column("owner_group", NAME),
    column("sites", TEXT),
    column("created_at", REAL),
    optional("expires_at", REAL),
    optional("revoked_at", REAL),
    optional("parent_id", ID),  # the operator's token that an agent exchanged for this one
    optional("agent_key", HASH),  # which agent that was
    optional("current_id", ID),  # of a secret that was rotated away: the token that it stands for
    sa.Index("tokens_by_hash", "sha256", unique=True),
    sqlite_autoincrement=True,
)

# Those who have signed on through an issuer, or whom an operator has added or changed. Others have no row.
users = table(
    "users",
    key("name", NAME),
    column("state", WORD),
    column("reason", TEXT),
    column("changed_at", REAL),  # of the state
    column("settled", FLAG),  # their jobs are as the state wants them
    column("owner_group", NAME),  # the latest that an operator or their issuer gave, or empty
    optional("regrouped_at", REAL),  # when an operator last moved them to it
)

# One row for each owner and request id, by their hash. It outlives its job.
requests = table("requests", key("sha256", HASH), column("content_sha256", HASH), column("job_id", ID))

# Who has shown that they have an input archive. Its hash alone gives no right to it.
sandboxes = table(
    "sandboxes", key("owner", NAME), key("sha256", HASH), column("size", ID), column("created_at", REAL)
)

# A submission's JDL and inputs, once for all its subjobs, and in later sections the files that patterns
# and splitting gave. Compressed, in parts that fit a MySQL packet.
descriptions = table(
    "descriptions", key("job_id", ID), key("section", INT), key("part", INT), column("data", BYTES)
)

jobs = table(
    "jobs",
    key("id", ID),
    column("kind", WORD),
    column("parent_id", ID),  # 0 for none
    column("position", INT),
    column("owner", NAME),
    column("owner_group", NAME),
    column("name", NAME),
    column("job_type", NAME),
    column("job_group", NAME),
    optional("listed_group", NAME),  # the JobGroup, unless the parent stands for this job there
    column("submitted_at", REAL),
    column("max_failures", INT),
    column("max_losses", INT),
    column("state", WORD),
    column("minor_status", TEXT),
    column("application_status", TEXT),
    column("site", NAME),
    optional("exit_code", INT),
    column("attempts", INT),  # the number of the attempt that its state follows, and whose result stands
    column("failures", INT),
    column("losses", INT),
    column("interruptions", INT),
    column("changes", TEXT),  # what `modify` asked for, as JSON
    column("queue_id", ID),  # 0 unless Waiting or leased
    optional("due_at", REAL),  # when the Optimizer should take it up
    column("watching", FLAG),  # it has rows in `waits`
    column("updated_at", REAL),
    optional("learned", TEXT),  # what earlier attempts and siblings have shown about it, as JSON
    column("version", INT),  # of the program, which `mend` raises. A parent has the newest.
    column("booked", INT),  # how many of its attempts accounting has in the Provenance DB already
    optional("second_attempt", TEXT),  # while two are open, the later one, as JSON
    optional("numbered", INT),  # of the last second attempt that it was given
    sa.Index("jobs_by_state", "state", "queue_id", "id"),
    sa.Index("jobs_by_parent", "parent_id", "id"),
    sa.Index("jobs_by_owner", "parent_id", "owner", "id"),
    sa.Index("jobs_by_group", "listed_group", "id"),
    sa.Index("jobs_by_due", "due_at"),
)

history = table(
    "history",
    key("id", ID),  # from the counter, so ids follow the order of commits
    column("job_id", ID),
    column("attempt", INT),
    column("state", WORD),
    column("minor_status", TEXT),
    column("source", WORD),
    column("time", REAL),
    sa.Index("history_by_job", "job_id", "id"),
)

progress = table(
    "progress",
    key("job_id", ID),
    column("first_id", ID),
    column("total", INT),
    column("leaves", INT),
    column("fan_in", INT),
    column("created", INT),
    column("phase", WORD),
    column("blocker", TEXT),
    column("intent", WORD),
    column("reason", TEXT),
    column("changes", TEXT),
    column("merged", FLAG),
    column("breaker", WORD),
    column("misfires", INT),
    optional("pace_since", REAL),
    column("pace_from", INT),
    optional("merge_status", TEXT),
    optional("versions", TEXT),
    optional("mending", WORD),
    column("mended", INT),
    optional("blocks", TEXT),
    *(optional(f"files_{name}", INT) for name in ("taken", "done", "failed", "waiting", "refused")),
    optional("closing", WORD),
    *(column(state.lower(), INT) for state in State),
    sa.Index("progress_by_phase", "phase"),
    sa.Index("progress_by_breaker", "breaker"),
    sa.Index("progress_by_mending", "mending"),
)

# The campaigns that extend a sample, which is known by its first part. They stay here after archiving,
# and are changed under the history counter's lock.
extensions = table(
    "extensions", key("job_id", ID), column("sample_id", ID), sa.Index("extensions_by_sample", "sample_id")
)

# A parent's Failed subjobs, counted by their MinorStatus.
causes = table(
    "causes",
    key("job_id", ID),
    key("sha256", HASH),
    column("count", INT),
    column("message", TEXT),
    column("example_id", ID),
    sa.Index("causes_by_count", "job_id", "count"),
)

# A job is checked again when its subject changes: `job:ID`, a logical name, or a folder with its slash.
waits = table(
    "waits",
    key("subject", NAME),
    key("job_id", ID),
    column("due", FLAG),
    sa.Index("waits_by_job", "job_id"),
    sa.Index("waits_by_due", "due"),
)

queues = table(
    "queues",
    key("id", ID, serial=True),
    column("sha256", HASH),
    column("owner", NAME),
    column("owner_group", NAME),
    column("needs", TEXT),
    column("waiting", ID),
    column("active", ID),
    column("occupied", FLAG),
    sa.Index("queues_by_key", "sha256", unique=True),
    sa.Index("queues_by_occupied", "occupied"),
    sqlite_autoincrement=True,
)

ces = table("ces", key("site", NAME), key("name", NAME), column("shape", TEXT), column("seen_at", REAL))

pilots = table(
    "pilots",
    key("id", ID, serial=True),
    column("sha256", HASH),  # of its token
    column("token_id", ID),  # the agent's
    column("site", NAME),
    column("ce", NAME),
    column("shape", TEXT),  # the CE's, when the pilot was made
    column("state", WORD),
    column("batch_id", NAME),
    column("node", TEXT),
    column("sequence", ID),
    column("created_at", REAL),
    optional("started_at", REAL),
    column("lease_seconds", REAL),  # 0 for the server's setting
    optional("lease_expires_at", REAL),  # shared by all its open attempts
    optional("ended_at", REAL),
    column("reason", TEXT),
    optional("unneeded", FLAG),  # its agent cancelled it for lack of work, which is no failure
    sa.Index("pilots_by_hash", "sha256", unique=True),
    sa.Index("pilots_by_lease", "lease_expires_at"),
    sa.Index("pilots_by_state", "state", "site", "ce"),
    sqlite_autoincrement=True,
)

attempts = table(
    "attempts",
    key("job_id", ID),
    key("number", INT),
    column("secret", HASH),
    column("pilot_id", ID),
    optional("holder_id", ID),  # the pilot, while the attempt is open
    column("queue_id", ID),
    column("cores", INT),
    column("peek", FLAG),  # somebody waits for its logs
    column("matched_at", REAL),
    column("version", INT),  # of the job's program
    optional("started_at", REAL),
    optional("closed_at", REAL),
    optional("outcome", WORD),
    optional("message", TEXT),
    optional("batch_id", NAME),  # in direct mode, where these two aren't the pilot's
    optional("node", TEXT),
    optional("orders", TEXT),  # what its owner wants of the running payload, as JSON
    optional("parameters", TEXT),  # those that the payload set, as JSON
    optional("speculative", FLAG),  # it began beside another
    optional("resumed_seconds", REAL),  # of the work in the checkpoint that it started from
    optional("saved_seconds", REAL),  # of its own work, up to its last checkpoint
    sa.Index("attempts_by_holder", "holder_id"),
)

# What the pilot measured. The key keeps it once, whether the attempt was accepted or stale.
results = table(
    "results",
    key("job_id", ID),
    key("number", INT),
    optional("exit_code", INT),
    column("wall_seconds", REAL),
    column("cpu_seconds", REAL),
    column("memory_mb", REAL),
    optional("ending_signal", INT),  # with 128 added if it dumped core
)

# An attempt's logs and output archive. Small ones are in `data`, and the rest in the sandbox store,
# except for output that stays on a site's storage element for a merge.
files = table(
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

# The end of a running payload's logs, as of the last time that somebody asked.
peeks = table("peeks", key("job_id", ID), key("number", INT), key("kind", WORD), column("data", BYTES))

sites = table("sites", key("name", NAME), column("state", WORD), column("reason", TEXT))

# What the servers sign their own tickets with.
signing_keys = table("signing_keys", key("name", WORD), column("value", HASH))

catalogue = table(
    "catalogue",
    key("id", ID, serial=True),
    column("name", NAME),
    column("owner", NAME),
    column("owner_group", NAME),
    column("size", ID),
    column("sha256", HASH),
    column("job_id", ID),  # the job and attempt that made it, or 0
    column("attempt", INT),
    column("created_at", REAL),
    sa.Index("catalogue_by_name", "name", unique=True),
    sa.Index("catalogue_by_job", "job_id"),
    sqlite_autoincrement=True,
)

replicas = table(
    "replicas",
    key("file_id", ID),
    key("element", NAME),
    column("path", TEXT),
    column("managed", FLAG),  # we wrote it, so we may delete it
    column("state", WORD),
    sa.Index("replicas_by_state", "state"),
)

lineage = table(
    "lineage",
    key("job_id", ID),
    key("number", INT),
    key("direction", WORD),
    key("name", NAME),
    column("sha256", HASH),
)

# Replicas that are wanted.
copies = table(
    "copies",
    key("file_id", ID),
    key("element", NAME),
    column("tries", INT),
    column("error", TEXT),
    optional("due_at", REAL),  # none once it has been given up
    sa.Index("copies_by_due", "due_at"),
)

# Paths on storage elements that nothing refers to. One is listed before it is written, and struck off in the
# transaction that publishes it, so that no crash leaves a stray file for ever.
loose_files = table(
    "loose_files",
    key("id", ID, serial=True),
    column("element", NAME),
    column("path", TEXT),
    column("job_id", ID),  # the attempt that may still publish it, or 0
    column("number", INT),
    column("plan", TEXT),  # what it is to become, as JSON
    column("due_at", REAL),  # when to delete it
    sa.Index("loose_files_by_job", "job_id"),
    sa.Index("loose_files_by_due", "due_at"),
    sqlite_autoincrement=True,
)
