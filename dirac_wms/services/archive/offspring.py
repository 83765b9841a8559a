"""Whether an archived family may have to run again, to make a catalogue file or what one was made from."""

import sqlalchemy as sa

from dirac_wms.core.states import FINAL
from dirac_wms.db.database import KEYS, Database, Transaction
from dirac_wms.db.tables import catalogue, jobs, lineage
from dirac_wms.services.archive.families import Family, load_families
from dirac_wms.services.archive.reading import snapshot
from dirac_wms.services.ledger import SELECT_JOBS, JobDb

# A search that grows beyond this many files or families ends with a yes, which loses nothing.
_MOST = 10_000
_READERS = (
    sa.select(lineage.c.job_id, lineage.c.name, lineage.c.sha256)
    .where(lineage.c.name.in_(KEYS), lineage.c.direction == "read")
    .limit(_MOST + 1)
)


def has_offspring(db: JobDb, archive: Database, origin: Family) -> bool:
    seen, waiting = {origin.job_id}, [origin]
    while waiting:
        family = waiting.pop()
        registered = sa.select(catalogue.c.id).where(family.covers(catalogue.c.job_id)).limit(1)
        unfinished = sa.select(jobs.c.id).where(
            jobs.c.id == family.job_id, jobs.c.state.not_in([state.value for state in FINAL])
        )
        if db.read(lambda tx: tx.row(registered) or tx.row(unfinished)):  # noqa: B023
            return True
        # The Job DB first, since jobs move from there.
        made = {use for read in (db.read, archive.read) for use in read(lambda tx: _made(tx, family))}  # noqa: B023
        for read in (db.read, archive.read) if made else ():
            readers = read(lambda tx: _readers(tx, made))  # noqa: B023
            if readers is None or len(seen) > _MOST:
                return True
            waiting += (reader for reader in readers if reader.job_id not in seen)
            seen.update(reader.job_id for reader in readers)
    return False


def _made(tx: Transaction, family: Family) -> list[tuple[str, str]]:
    query = sa.select(lineage.c.name, lineage.c.sha256).where(lineage.c.direction == "made")
    return [tuple(row) for row in tx.rows(query.where(family.covers(lineage.c.job_id)).limit(_MOST + 1))]


def _readers(tx: Transaction, made: set[tuple[str, str]]) -> list[Family] | None:
    snapshot(tx)
    rows = tx.rows_in(_READERS, sorted({name for name, _ in made}))
    if max(len(made), len(rows)) > _MOST:
        return None
    readers = tx.rows_in(SELECT_JOBS, list({row.job_id for row in rows if row[1:] in made}))
    return load_families(tx, list({job.parent_id or job.id for job in readers}))
