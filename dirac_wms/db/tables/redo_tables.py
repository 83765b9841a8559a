"""Redos that are under way, and what they leave for later stages to know.

A `scope` says whose jobs a redo covers: `GROUP/OWNER`, or nothing for everybody's.
"""

import sqlalchemy as sa

from dirac_wms.db.schema import column, key, optional, table
from dirac_wms.db.types import FLAG, ID, NAME, REAL, TEXT, WORD

# A row lasts until all of its jobs have been sent back and let go.
redos = table(
    "redos",
    key("id", ID, serial=True),
    column("asked_by", NAME),
    column("scope", NAME),
    column("reason", TEXT),
    optional("names", TEXT),  # the files whose readers are yet to be listed, as JSON
    column("is_walked", FLAG),  # no job is left to send back
    column("due_at", REAL),  # when the background duty takes it over
    sqlite_autoincrement=True,
)

# The jobs that a redo has come to. None of them starts while it has a row here.
redo_jobs = table(
    "redo_jobs",
    key("redo_id", ID),
    key("job_id", ID),
    column("step", WORD),
    sa.Index("redo_jobs_by_job", "job_id"),
    sa.Index("redo_jobs_by_step", "redo_id", "step", "job_id"),
)

# Jobs that were sent back and haven't succeeded since. Their files in the catalogue are outdated.
outdated_jobs = table(
    "outdated_jobs",
    key("job_id", ID),
    column("root_id", ID),
    column("scope", NAME),
    column("may_add", FLAG),  # it may write a name that has no file now
    sa.Index("outdated_by_root", "root_id", "may_add", "job_id"),
)

# Names that a user has asked to redo, or that a redone job has written or ceased to write.
redone_files = table(
    "redone_files",
    key("id", ID, serial=True),
    column("name", NAME),
    column("scope", NAME),
    column("file_id", ID),  # what the name had then, or 0
    column("last_job_id", ID),  # the last that had been submitted
    column("redo_id", ID),  # one that has yet to accept it, or 0
    column("is_accepted", FLAG),  # all that read another version has been sent back
    column("maker_id", ID),  # the submission whose redone job wrote or dropped it, or 0
    column("is_new", FLAG),  # that job had not written it before, or gave it other metadata
    column("version", ID),  # a pin from this one on was made after it was new
    column("noted_at", REAL),
    sa.Index("redone_by_name", "name", "scope", unique=True),
    sa.Index("redone_by_redo", "redo_id"),
    sa.Index("redone_by_maker", "maker_id", "is_new", "version"),
    sqlite_autoincrement=True,
)
