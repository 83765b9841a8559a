"""Files' metadata, and what is on its way into the catalogue: the output of unfinished jobs, and uploads.

Names are claimed and inputs pinned under the history counter's lock. The counter `unclaimed` is the highest
id of the jobs that were submitted before these tables existed and are not in them yet.
"""

import sqlalchemy as sa

from dirac_wms.db.schema import column, key, optional, table
from dirac_wms.db.types import FLAG, HASH, ID, NAME, REAL, TEXT, WORD

# A number or a boolean has `number`, and text has `folded`. Those are what queries compare.
file_metadata = table(
    "file_metadata",
    key("file_id", ID),
    key("name", NAME),  # the key, in lower case
    column("spelling", NAME),
    column("kind", WORD),
    optional("whole", ID),  # an integer exactly, or a boolean
    optional("number", REAL),
    optional("text", NAME),
    optional("folded", NAME),  # with its ASCII letters in lower case
    sa.Index("metadata_by_number", "name", "number", "file_id"),
    sa.Index("metadata_by_text", "name", "folded", "file_id"),
    sqlite_with_rowid=False,
)

# Submissions that have OutputData. The row stays after archiving if it wrote a file or left a gap.
producers = table(
    "producers",
    key("job_id", ID),
    column("owner", NAME),
    column("owner_group", NAME),
    column("first_id", ID),  # of the jobs that run
    column("last_id", ID),
    optional("merge_id", ID),  # the final merge, if it has OutputData
    column("replaces", FLAG),
    column("taken_by", ID),  # the submission that has taken its place since it ended with no result, or 0
    column("wrote", FLAG),  # whether it has ever registered a file
    optional("repeats", ID),  # for a remake, the job whose files it makes again
    sa.Index("producers_by_merge", "merge_id"),
    sa.Index("producers_by_repeated", "repeats"),
)

# The final merges of values and of split nodes, if they have OutputData. A row lasts as its producer's does.
block_merges = table(
    "block_merges",
    key("merge_id", ID),
    column("root_id", ID),
    column("first_id", ID),  # of the subjobs under it
    column("last_id", ID),
    sa.Index("block_merges_by_root", "root_id"),
)

# What jobs are still to write. A success deletes its rows, so those of a job that has ended are gaps.
claims = table(
    "output_claims",
    key("job_id", ID),
    key("name", NAME),
    column("root_id", ID),
    column("kind", WORD),  # a ClaimKind
    optional("start", NAME),  # of a glob or an outline, up to its first wildcard
    column("taken_by", ID),  # the submission that has taken its place since it ended, or 0
    optional("number", ID),  # from the counter `claims`, in the order of commits
    sa.Index("claims_by_number", "number"),
    sa.Index("claims_by_name", "name"),
    sa.Index("claims_by_start", "kind", "start"),
    sa.Index("claims_by_root", "root_id", "kind"),
)

# What a subjob's result is made from, by the outline of the campaign's names.
covers = table(
    "output_covers",
    key("outline", NAME),
    key("start", NAME),  # an input file, a parameter, or the first event, padded
    key("job_id", ID),
    column("root_id", ID),
    column("events", ID),  # 0 unless it is a range of events
    sa.Index("covers_by_job", "job_id"),
    sa.Index("covers_by_root", "root_id"),
    sa.Index("covers_by_size", "outline", "events"),
)

# Files that were removed or replaced, for as long as a pin is older.
retired_files = table(
    "retired_files",
    key("id", ID, serial=True),
    column("name", NAME),
    column("sha256", HASH),
    column("root_id", ID),  # the submission that replaced it, or 0
    column("retired_at", REAL),
    sa.Index("retired_by_name", "name"),
    sqlite_autoincrement=True,
)

# Names whose last file was removed by ReplaceOutput, and not by a user.
superseded_names = table("superseded_names", key("name", NAME))

# The last retired file when a job's or a whole campaign's input was settled.
input_pins = table(
    "input_pins", key("job_id", ID), column("retired_id", ID), sa.Index("pins_by_age", "retired_id")
)

uploads = table(
    "uploads",
    key("id", HASH),
    column("owner", NAME),
    column("owner_group", NAME),
    column("target", NAME),  # a file, or a folder with its slash
    column("overwrite", FLAG),
    column("state", WORD),
    column("heard_at", REAL),
    optional("lost_after", ID),  # the last history id when it fell silent or was cancelled
    optional("metadata", TEXT),  # for each of its files, as JSON
    sa.Index("uploads_by_state", "state", "heard_at"),
)

upload_files = table(
    "upload_files",
    key("upload_id", HASH),
    key("name", NAME),
    column("size", ID),
    column("sha256", HASH),
    column("element", NAME),
    column("path", TEXT),
)
