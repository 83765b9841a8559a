"""The operations that list and resume the work that a restore has put on hold."""

from dirac_wms.api.operations.arguments import Name
from dirac_wms.api.operations.table import OPERATORS, Context, Effect, Table
from dirac_wms.services.restore.resumption import RestoreStatus

table = Table()


@table.add(OPERATORS, Effect.READS)
def get_restore_status(c: Context) -> RestoreStatus:
    """The jobs that are held since a restore, by owner, and how far the replicas have been checked."""
    return c.wms.resumption.status()


@table.add(OPERATORS, Effect.CHANGES)
def resume_after_restore(c: Context, owners: tuple[Name, ...] = ()) -> RestoreStatus:
    """Lets the held jobs of these owners go on or, with none, all jobs, copies and deletions."""
    return c.wms.resumption.resume(c.caller, owners)
