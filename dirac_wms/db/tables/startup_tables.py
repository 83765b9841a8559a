"""Pilots' files and logs. No transaction locks these together with the main tables."""

import sqlalchemy as sa

from dirac_wms.db.schema import column, key, table
from dirac_wms.db.types import BYTES, HASH, ID, INT, NAME, REAL, TEXT

# Anyone may fetch these, so they are kept apart from users' sandboxes.
pilot_files = table("pilot_files", key("sha256", HASH), column("size", ID), column("used_at", REAL))

# In parts that fit a MySQL packet.
pilot_file_parts = table("pilot_file_parts", key("sha256", HASH), key("part", INT), column("data", BYTES))

pilot_sets = table(
    "pilot_sets",
    key("site", NAME),  # empty for the collaboration's
    column("sha256", HASH),  # of its manifest, or empty once the set is removed
    column("manifest", TEXT),
    column("published_by", NAME),
    column("published_at", REAL),
)

pilot_logs = table(
    "pilot_logs",
    key("pilot_id", ID),
    column("data", BYTES),  # compressed
    column("saved_at", REAL),
    sa.Index("pilot_logs_by_age", "saved_at"),
)
