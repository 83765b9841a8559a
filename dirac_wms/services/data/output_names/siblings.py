"""Keeps the subjobs that a campaign gains from writing what its earlier subjobs write."""

import sqlalchemy as sa

from dirac_wms.core.errors import Conflict
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables.data_tables import claims
from dirac_wms.services.data.output_names.claim_search import ClaimKind
from dirac_wms.services.data.output_names.naming import Batch, Producer
from dirac_wms.services.data.replicas import files_named

_CLAIMED = sa.select(*claims.c["name", "job_id", "root_id", "kind"]).where(claims.c.name.in_(KEYS))


def require_own_names(tx: Transaction, producer: Producer, batch: Batch) -> None:
    """Claims are read before files, since one transaction turns the former into the latter."""
    names = [name for _, name in batch.names]
    writers = {
        row.name: row.job_id
        for row in tx.rows_in(_CLAIMED, names)
        if row.root_id == producer.job_id and row.kind in (ClaimKind.NAME, ClaimKind.GLOB)
    }
    writers |= {name: f.job_id for name, f in files_named(tx, names).items() if producer.has(f.job_id)}
    for job_id, name in batch.names:
        if writers.setdefault(name, job_id) != job_id:
            raise Conflict(
                f"subjob {writers[name]} writes {name} already. Give each subjob a name of its own in "
                "OutputPath or OutputData; those whose names have no placeholder get a subfolder each",
                name=name,
            )
