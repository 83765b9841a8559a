"""Who is signed in to the portal."""

import sqlalchemy as sa

from dirac_wms.db.schema import column, key, optional, table
from dirac_wms.db.types import HASH, ID, NAME, REAL, TEXT, WORD

# Sessions, and the one-time links that become sessions. Each stands for the token that it was made with.
portal_sessions = table(
    "portal_sessions",
    key("sha256", HASH),
    column("token_id", ID),  # 0 for an issuer's token, which has no row
    column("role", WORD),
    column("owner", NAME),
    column("owner_group", NAME),
    column("sites", TEXT),  # as JSON
    column("rights", TEXT),  # as JSON
    column("created_at", REAL),
    column("expires_at", REAL),
    optional("token_expires_at", REAL),
    sa.Index("portal_sessions_by_owner", "owner"),
    sa.Index("portal_sessions_by_expiry", "expires_at"),
)
