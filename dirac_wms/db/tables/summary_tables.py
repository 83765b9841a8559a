"""Summaries of the live jobs, which background duties keep so that no page has to read every job.

No transaction that changes a job touches them.
"""

from dirac_wms.db.schema import column, key, labels_and_figures, table
from dirac_wms.db.types import ID, INT, NAME, REAL, TEXT, WORD

# The kinds of job that a block of consecutive ids holds.
job_blocks = table("job_blocks", key("block", ID), column("marks", TEXT))

# What never changes about its jobs: their names, case-folded, and the first and last time of submission.
block_labels = table(
    "block_labels", key("block", ID), column("earliest", REAL), column("latest", REAL), column("names", TEXT)
)

# An owner's jobs by state, as JSON, once in each step of time. An empty owner is everybody.
# Step 0 is the latest count, which has the causes of failures too.
job_samples = table(
    "job_samples", key("step", INT), key("slot", ID), key("owner", NAME), column("data", TEXT)
)

# A complete snapshot in `live_sums`: when it was read, in ms, and the counter `archived` at that moment.
sum_editions = table("sum_editions", key("made", ID), column("archived", ID), column("due_at", REAL))

# The live attempts and the pilots, added up by the hour and by the day.
live_sums = table(
    "live_sums",
    key("made", ID),
    key("kind", WORD),
    key("step", INT),
    key("began", ID),
    key("number", INT),
    *labels_and_figures(),
)
