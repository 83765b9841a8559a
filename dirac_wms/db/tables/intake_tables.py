"""What open-ended campaigns have made of their files. It changes only under the history counter's lock.

None of it is archived, since a campaign's subjobs and the catalogue give it again.
"""

import sqlalchemy as sa

from dirac_wms.db.schema import column, key, optional, table
from dirac_wms.db.types import FLAG, ID, INT, NAME, REAL, TEXT, WORD

# The names of files that came, went or changed while a campaign was listening.
file_changes = table(
    "file_changes",
    key("id", ID),  # from the counter `file_changes`, so ids follow the order of commits
    column("name", NAME),
)

intakes = table(
    "intakes",
    key("job_id", ID),
    column("revision", ID),  # rises with each change here or to its files
    column("stage", WORD),
    column("last_change", ID),  # that it has read
    column("listed", INT),  # how many of its subjobs have their files in `intake_files`
    column("is_busy", FLAG),  # a pass has begun and not ended
    optional("due_at", REAL),  # of the next pass, if nothing changes sooner
)

intake_files = table(
    "intake_files",
    key("job_id", ID),
    key("name", NAME),
    column("subjob_id", ID),  # 0 while it waits, and -1 if it can't be taken
    column("maker_id", ID),  # the job that made it, or 0
    column("seen_at", REAL),
    optional("problem", TEXT),
    sa.Index("intake_files_by_subjob", "job_id", "subjob_id", "name"),
)
