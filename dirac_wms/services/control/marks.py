"""Marks that a user's programs put on jobs, so that just one of them deals with each."""

import hashlib
from dataclasses import replace

import msgspec
import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, NotFound, TooLarge
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import PAGE_ROWS
from dirac_wms.db.counters import counter
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables.deadline_and_mark_tables import marks
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.records import Page
from dirac_wms.services.jobdb.selection import Selection

_THIS = marks.c.mark == sa.bindparam("name")
_CLAIMANTS = sa.select(marks.c.job_id, marks.c.claimant).where(_THIS, marks.c.job_id.in_(KEYS))
_MARKED = (
    sa.select(marks.c.job_id)
    .where(_THIS, marks.c.job_id > sa.bindparam("after"))
    .order_by(marks.c.job_id)
    .limit(PAGE_ROWS)
)


class Marks:
    """Each owner has their own. They need neither the Provenance DB nor a subjob to have been made."""

    def __init__(self, db: JobDb) -> None:
        self._db = db

    def claim(self, selection: Selection, mark: str, claimant: str) -> list[int]:
        """Those jobs that this claimant was the first to mark, now or earlier."""
        if len(selection.ids) > PAGE_ROWS:
            raise TooLarge(f"one request may mark at most {PAGE_ROWS} jobs")
        name, mine = _hash(selection.caller.owner, mark), _hash(claimant)

        def write(tx: Transaction) -> list[int]:
            absent = selection.unmatched(tx)
            if selection.ranges:
                replace(absent, ids=()).refuse()
                raise BadInput("jobs are marked by their ids, not by ranges")
            if absent.ids and absent.ids[-1] > counter(tx, "job"):
                raise NotFound(f"there is no job {absent.ids[-1]}")
            earlier = dict(tx.rows_in(_CLAIMANTS, selection.ids, name=name))
            # Of two that insert at once, the loser's transaction is repeated.
            rows = [{"job_id": job_id} for job_id in selection.ids if job_id not in earlier]
            tx.insert(marks, rows, mark=name, claimant=mine)
            return [job_id for job_id in selection.ids if earlier.get(job_id, mine) == mine]

        return self._db.write(write)

    def page(self, caller: Caller, mark: str, after: int) -> Page[int]:
        name = _hash(caller.owner, mark)
        ids = [row.job_id for row in self._db.read(lambda tx: tx.rows(_MARKED, name=name, after=after))]
        return Page(ids, ids[-1] if len(ids) == PAGE_ROWS else 0)


def _hash(*parts: str) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()
