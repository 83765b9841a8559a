"""The messages that jobs' `Notify` addresses are to get."""

import sqlalchemy as sa

from dirac_wms.db.schema import column, key, optional, table
from dirac_wms.db.types import ID, NAME, REAL, WORD

# A row outlives its job's archiving. Rows are claimed under the history counter's lock.
notices = table(
    "notices",
    key("job_id", ID),
    column("owner", NAME),
    column("address", NAME),
    column("stage", WORD),
    optional("ended_at", REAL),  # when its job was seen to have ended
    optional("due_at", REAL),  # of the next try, or once it is sent, when it stops counting against its owner
    sa.Index("notices_by_due", "stage", "due_at"),
    sa.Index("notices_by_owner", "owner", "stage"),
)
