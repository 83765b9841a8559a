"""The servers that share the database."""

from dirac_wms.api.operations.table import OPERATORS, Context, Effect, Table
from dirac_wms.services.servers.membership import ServerRecord, server_records

table = Table()


@table.add(OPERATORS, Effect.READS)
def list_servers(c: Context) -> list[ServerRecord]:
    """The servers of a MySQL database, with their services and the duties that each holds. None on SQLite."""
    return c.wms.db.read(server_records)
