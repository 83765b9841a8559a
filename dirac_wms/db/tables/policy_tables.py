"""Policies, raised limits and quarantines. The counter `policy` rises with each change to the first three."""

import sqlalchemy as sa

from dirac_wms.db.schema import column, key, table
from dirac_wms.db.types import FLAG, ID, INT, NAME, REAL, TEXT, WORD

# `subject` is a group or a site. With `ce`, the row comes from that CE's settings.
policies = table(
    "policies",
    key("scope", WORD),
    key("subject", NAME),
    key("ce", NAME),
    key("name", WORD),
    column("value", TEXT),
)

# Every attribute of jobs that a policy has ever read. A grid queue says how many of them its key covers.
policy_names = table("policy_names", key("position", INT), column("name", NAME))

quarantines = table(
    "quarantines",
    key("node", NAME),  # site/host
    column("since", REAL),
    column("probe_at", REAL),
    column("probes", INT),  # that have failed
    column("reason", TEXT),
)

# The attempts that each node has failed since its last success.
strikes = table(
    "strikes",
    key("job_id", ID),
    key("number", INT),
    column("node", NAME),
    column("outcome", WORD),
    column("message", TEXT),
    column("seconds", REAL),  # that it ran
    column("time", REAL),
    column("refunded", FLAG),  # the job has been made good
    sa.Index("strikes_by_node", "node", "time"),
)

# A subjob of this parent asked for too little, so those that haven't started get more.
lessons = table(
    "lessons",
    key("job_id", ID),
    key("resource", WORD),
    key("asked", ID),
    column("raised", ID),
    column("taught", INT),  # how many of the subjobs have been looked at
    column("pending", FLAG),
    sa.Index("lessons_by_pending", "pending"),
)
