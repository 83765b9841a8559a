"""Followed logs, rendezvous and delegated credentials. Their rows are locked after attempts."""

import sqlalchemy as sa

from dirac_wms.db.schema import column, key, optional, table
from dirac_wms.db.types import BYTES, HASH, ID, INT, NAME, REAL, TEXT, WORD

# A stretch of a running payload's log that somebody follows. It goes, with its chunks, unless it is renewed.
log_windows = table(
    "log_windows",
    key("id", ID),
    column("job_id", ID),
    column("number", INT),
    column("stream", WORD),
    column("start", ID),
    column("filled_to", ID),
    column("expires_at", REAL),
    sa.Index("log_windows_by_job", "job_id"),
)

log_chunks = table("log_chunks", key("window_id", ID), key("ends_at", ID), column("data", BYTES))

# Each subjob's latest check-in at a barrier. It counts while that attempt is open, or if it succeeded.
check_ins = table(
    "check_ins",
    key("parent_id", ID),
    key("barrier", NAME),
    key("job_id", ID),
    column("number", INT),
    column("message", TEXT),
    sa.Index("check_ins_by_job", "job_id"),
)

credentials = table(
    "credentials",
    key("owner", NAME),
    key("kind", WORD),
    column("version", HASH),
    column("sealed", BYTES),
    column("delegated_at", REAL),
    optional("expires_at", REAL),
    optional("token_id", ID),  # that delegated it: 0 for an issuer's, and none if that wasn't recorded
)
