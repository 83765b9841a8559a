"""The audit trail."""

import sqlalchemy as sa

from dirac_wms.db.schema import column, key, table
from dirac_wms.db.types import ID, NAME, REAL, TEXT, WORD

# A row is committed before its action starts, and gets its outcome afterwards.
audit = table(
    "audit",
    key("id", ID, serial=True),
    column("time", REAL),
    column("owner", NAME),
    column("role", WORD),
    column("token_id", ID),
    column("action", NAME),
    column("arguments", TEXT),  # as JSON
    column("outcome", WORD),
    column("result", TEXT),  # as JSON
    sa.Index("audit_by_owner", "owner", "id"),
    sa.Index("audit_by_action", "action", "id"),
    sqlite_autoincrement=True,
)
