"""Shares and limits. All but the last three change only under the history counter's lock."""

import sqlalchemy as sa

from dirac_wms.db.schema import column, key, optional, table
from dirac_wms.db.types import ID, NAME, REAL

# An empty owner is the group itself, and an empty group is this owner in every group.
weights = table("weights", key("owner_group", NAME), key("owner", NAME), column("weight", REAL))

# An empty name is any. The four together are too long for one of MySQL's keys.
limits = table(
    "limits",
    key("id", ID, serial=True),
    column("owner_group", NAME),
    column("owner", NAME),
    column("site", NAME),
    column("job_type", NAME),
    optional("max_jobs", ID),
    optional("max_cores", ID),
    sa.Index("limits_by_site", "site"),
    sqlite_autoincrement=True,
)

# The columns after the key are a `Use`.
core_use = table(
    "core_use",
    key("owner_group", NAME),
    key("owner", NAME),
    column("cores", ID),
    column("core_seconds", REAL),
    column("at", REAL),
)

# Use that no longer counts against an owner or, with an empty owner, a group.
# See services/scheduling/short_term_share.py.
write_offs = table(
    "write_offs",
    key("owner_group", NAME),
    key("owner", NAME),
    column("weight", REAL),
    column("amount", REAL),
    column("at", REAL),
)

# The columns after the key are a `Lengths`.
job_lengths = table(
    "job_lengths",
    key("queue_id", ID),
    column("jobs", REAL),
    column("seconds", REAL),
    column("squares", REAL),
)

# Leased jobs, kept only for the sites that a limit names.
site_loads = table("site_loads", key("queue_id", ID), key("site", NAME), column("jobs", ID))

# When each queue or its owner's use last changed, in the order of commits. Queue 0 is the weights and limits.
queue_changes = table(
    "queue_changes",
    key("queue_id", ID),
    column("version", ID),
    sa.Index("queue_changes_by_version", "version"),
)

# The groups that an issuer's settings have named.
sign_on_groups = table("sign_on_groups", key("name", NAME))

# A pilot that is making room for one job of a queue.
reservations = table("reservations", key("pilot_id", ID), column("queue_id", ID), column("since", REAL))

# When a server last looked a queue up by its key, and so may still put jobs in it.
queue_lookups = table("queue_lookups", key("queue_id", ID), column("at", REAL))
