"""Every operation. After a change, `scripts/reference` brings the manual's tables up to date."""

from dirac_wms.api.operations import (
    accounting,
    agents,
    audit,
    data,
    events,
    jobs,
    live,
    overview,
    policy,
    restores,
    servers,
    sessions,
    shares,
    sites,
    startup,
    tokens,
    users,
    why,
)
from dirac_wms.api.operations.table import Table

OPERATIONS = Table(
    jobs.table,
    overview.table,
    events.table,
    live.table,
    why.table,
    sessions.table,
    data.table,
    sites.table,
    policy.table,
    shares.table,
    accounting.table,
    tokens.table,
    users.table,
    audit.table,
    servers.table,
    restores.table,
    agents.table,
    startup.table,
)
