"""The figures of the portal's first page."""

from dirac_wms.api.operations.arguments import Name
from dirac_wms.api.operations.table import USERS, Context, Effect, Table
from dirac_wms.services.monitoring.owner_counts import PeriodName
from dirac_wms.services.monitoring.summary import Summary

table = Table()


@table.add(USERS, Effect.READS)
def get_overview(c: Context, period: PeriodName = "day", owner: Name = "") -> Summary:
    """Live jobs by state, now and over time, their failures by cause, and the sites."""
    return c.wms.summarizer.summary(c.caller, period, owner)
