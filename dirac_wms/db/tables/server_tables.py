"""The installation, and the servers that share a MySQL database. SQLite lists no servers."""

from dirac_wms.db.schema import column, key, optional, table
from dirac_wms.db.types import HASH, ID, NAME, REAL, TEXT, WORD

# See db/installation.py. The Provenance DB has one too.
installation = table("installation", key("name", WORD), column("value", TEXT))

# One row for each process.
servers = table(
    "servers",
    key("id", HASH),
    column("place", TEXT),  # its machine and state folder, which a restart keeps
    column("url", TEXT),
    column("services", TEXT),  # with commas
    column("setup", TEXT),  # what the others must have in common with it, as JSON
    column("started_at", REAL),
    optional("expires_at", REAL),  # the lease on all its duties; none once it has left in good order
    column("bulletin", ID),  # the number of its last one
    optional("delay_seconds", REAL),  # how long it has lately kept pilots' calls waiting
)

duty_holders = table("duty_holders", key("duty", NAME), column("server_id", HASH))

# A server's recent notifications, for the others. Only it writes them, so they commit in order.
bulletins = table("bulletins", key("server_id", HASH), key("number", ID), column("news", TEXT))
