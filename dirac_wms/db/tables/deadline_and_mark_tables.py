"""Jobs' deadlines, and the marks that clients put on jobs."""

import sqlalchemy as sa

from dirac_wms.db.schema import column, key, table
from dirac_wms.db.types import HASH, ID, INT, REAL, WORD

# When a family's jobs stop waiting, and how many of them have been looked at since. It is changed
# under the history counter's lock.
deadlines = table(
    "deadlines",
    key("job_id", ID),
    column("due_at", REAL),
    column("attribute", WORD),
    column("position", INT),
    sa.Index("deadlines_by_due", "due_at"),
)

# A submission's Deadline, until that has been enforced.
cutoffs = table("cutoffs", key("job_id", ID), column("due_at", REAL), sa.Index("cutoffs_by_due", "due_at"))

# A row outlives its job's archiving. `mark` is the hash of an owner and a name.
marks = table("marks", key("mark", HASH), key("job_id", ID), column("claimant", HASH))
