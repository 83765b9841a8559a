"""What the Job Monitor keeps in the Job DB. A family is a parent with its subjobs, or a lone job.

Rows here are changed under the history counter's lock.
"""

import sqlalchemy as sa

from dirac_wms.db.schema import column, key, optional, table
from dirac_wms.db.tables import lineage
from dirac_wms.db.types import FLAG, HASH, ID, INT, NAME, REAL, WORD

# Finds who read a file, also one that has been removed.
sa.Index("lineage_by_name", lineage.c.name)

# Families that have ended, and those with a Lifetime.
endings = table(
    "endings",
    key("job_id", ID),
    optional("lifetime", REAL),
    optional("ended_at", REAL),
    optional("due_at", REAL),  # none while `archive_after_seconds` decides
    column("purge", FLAG),  # its owner wants its sandboxes gone too
    sa.Index("endings_by_due", "due_at", "ended_at"),
)

# Sealed families, which nothing changes any more. The counts run over the subjobs, and then the job itself.
departures = table(
    "departures",
    key("job_id", ID),
    column("first_id", ID),
    column("size", INT),
    column("copied", INT),
    column("planned", INT),  # what lies between `cleared` and this is in the next batch
    column("cleared", INT),
    column("purge", FLAG),
    optional("is_returning", FLAG),  # it is being brought back, so `cleared` falls
)

# A hash of each JobGroup that has an archived job, so that few others need the Provenance DB.
archived_groups = table("archived_groups", key("bucket", INT))

# Each DependsOn. `state` is that of the needed job once it has been archived.
dependencies = table(
    "dependencies",
    key("job_id", ID),
    key("needed_id", ID),
    optional("state", WORD),
    sa.Index("dependencies_by_need", "needed_id"),
)

# The files of the sandbox store. One is listed before it is written, and until it has been deleted.
stored = table(
    "stored",
    key("id", ID, serial=True),
    column("sha256", HASH),
    optional("due_at", REAL),  # when to delete it; none while it is held
    column("doomed", FLAG),  # a server is deleting it, and has until `due_at`
    sa.Index("stored_by_hash", "sha256", unique=True),
    sa.Index("stored_by_due", "due_at"),
    sqlite_autoincrement=True,
)

# Why a stored file is kept: as a family's input, as a job's output, or as an upload that awaits its job.
holds = table(
    "holds",
    key("sha256", HASH),
    key("owner", NAME),
    key("job_id", ID),  # 0 for an upload
    key("is_input", FLAG),
    column("size", ID),
    optional("due_at", REAL),  # when an upload is given up
    sa.Index("holds_by_job", "job_id"),
    sa.Index("holds_by_due", "due_at"),
)

# The distinct files that each owner holds, and a copy of the Provenance DB's `kept_usage`.
sandbox_usage = table(
    "sandbox_usage",
    key("owner", NAME),
    column("files", ID),
    column("size", ID),
    optional("archived_files", ID),
    optional("archived_size", ID),
)

# What owners have fetched, until it has expired. A merged result is under its parent's id.
fetches = table(
    "fetches",
    key("job_id", ID),
    column("root_id", ID),
    column("attempt", INT),
    column("kinds", INT),  # a bit for each of its files that has been fetched
    optional("fetched_at", REAL),  # the last time, once they all have
    column("archived", FLAG),
    column("position", ID),  # how many of a parent's subjobs have been seen to
    sa.Index("fetches_by_time", "archived", "fetched_at"),
    sa.Index("fetches_by_root", "root_id", "fetched_at"),
)
