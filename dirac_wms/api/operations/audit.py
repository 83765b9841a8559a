"""The audit trail."""

from dirac_wms.api.operations.arguments import Id, Name, Rows, Seconds
from dirac_wms.api.operations.table import OPERATORS, Context, Effect, Table
from dirac_wms.services.auth.audit import AuditRecord

table = Table()


@table.add(OPERATORS, Effect.READS)
def list_audit(
    c: Context,
    owner: Name = "",
    action: Name = "",
    last_seconds: Seconds = 0,
    before: Id = 0,
    limit: Rows = 100,
) -> list[AuditRecord]:
    """What operators and agents have changed, newest first."""
    c.check_spelling(owners=[owner])
    return c.wms.audit.records(owner, action, last_seconds, before, limit)
