"""What reports read in place of the archived attempts. Both tables can be rebuilt from those."""

import sqlalchemy as sa

from dirac_wms.db.provenance.tables import table
from dirac_wms.db.schema import column, key, labels_and_figures
from dirac_wms.db.types import HASH, ID, INT, REAL

# One row for each attempt. It counts once the Job DB's counter `archived` has reached its batch.
usage_facts = table(
    "usage_facts",
    key("job_id", ID),
    key("number", INT),
    column("batch", ID),
    column("longest", ID),  # a round bound on its length, which bounds the search for those that cross a time
    column("began", REAL),
    column("ended", REAL),
    *labels_and_figures(),
    sa.Index("usage_facts_by_batch", "batch"),
    sa.Index("usage_facts_by_end", "longest", "ended"),
)

# The facts up to the batch in the counter `folded`, added up by the hour and by the day.
usage_sums = table(
    "usage_sums",
    key("step", INT),  # in seconds
    key("began", ID),
    key("sha256", HASH),  # of the labels, which are too long for a key
    *labels_and_figures(),
)
