"""Shows a caller that this server knows its token, which the caller hasn't sent yet."""

import sqlalchemy as sa

from dirac_wms.core.errors import NotAuthenticated
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import pilots, tokens
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.wire.proof import signature

_HASHES = [
    sa.select(table.c.sha256)
    .where(table.c.sha256.between(sa.bindparam("low"), sa.bindparam("high")))
    .limit(1)
    for table in (tokens, pilots)
]


def prove(db: JobDb, hint: str, nonce: str, fingerprint: str) -> str:
    """`hint` begins the token's hash. A revoked token counts, so that its holder can be told of that."""

    def find(tx: Transaction) -> str | None:
        rows = (tx.row(query, low=hint.ljust(64, "0"), high=hint.ljust(64, "f")) for query in _HASHES)
        return next((row.sha256 for row in rows if row), None)

    if not (sha256 := db.read(find)):
        raise NotAuthenticated("this server doesn't know the token")
    return signature(sha256, nonce, fingerprint)
