"""Shares and limits."""

from dirac_wms.api.operations.arguments import Name
from dirac_wms.api.operations.table import OPERATORS, USERS, Context, Effect, Table
from dirac_wms.services.monitoring.shares_and_queues import LimitRecord, ShareRecord
from dirac_wms.services.scheduling.shares import Ceiling

table = Table()


@table.add(USERS, Effect.READS)
def list_shares(c: Context) -> list[ShareRecord]:
    """Groups' and owners' weights, and what they have used."""
    return c.wms.overview.shares(c.caller)


@table.add(OPERATORS, Effect.CHANGES)
def set_share(c: Context, group: Name = "", owner: Name = "", weight: float | None = None) -> bool:
    """Sets a group's or an owner's weight or, with no weight, takes it away."""
    c.check_spelling(group, [owner])
    c.wms.shares.set_weight(group, owner, weight)
    c.wms.tokens.note_command("share", group=group, owner=owner, weight=weight)
    return True


@table.add(USERS, Effect.READS)
def list_limits(c: Context) -> list[LimitRecord]:
    """The limits on running jobs and cores, and how much of each is taken."""
    return c.wms.overview.limits(c.caller)


@table.add(OPERATORS, Effect.CHANGES)
def set_limit(
    c: Context,
    group: Name = "",
    owner: Name = "",
    site: Name = "",
    job_type: Name = "",
    max_jobs: Ceiling = None,
    max_cores: Ceiling = None,
) -> bool:
    """Sets or lifts the limit on the jobs that agree with all the names given."""
    c.check_spelling(group, [owner])
    c.wms.shares.set_limit(group, owner, site, job_type, max_jobs, max_cores)
    names = {"group": group, "owner": owner, "site": site, "job_type": job_type}
    c.wms.tokens.note_command("limit", **names, max_jobs=max_jobs, max_cores=max_cores)
    return True
