"""Turns archived attempts into the rows that reports are made from."""

import hashlib
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import mysql, sqlite

from dirac_wms.db.counters import counter, set_counter
from dirac_wms.db.database import KEYS, Database, Transaction
from dirac_wms.db.provenance.usage_tables import usage_facts, usage_sums
from dirac_wms.db.tables import attempts, jobs
from dirac_wms.services.accounting.facts import FIGURES, LABELS, PEAK, attempt_facts
from dirac_wms.services.accounting.periods import DAY, HOUR, Period
from dirac_wms.services.accounting.tally import Key, Tally, combine, new_figures
from dirac_wms.services.jobdb.ledger import JobDb

LENGTHS = (600, HOUR, 6 * HOUR, 2 * DAY, 16 * DAY, 2**40)
_FACTS_A_FOLD = 20_000
_ALWAYS = Period(0, sys.float_info.max)
_UNBOOKED = usage_facts.c.job_id.in_(KEYS) & (
    usage_facts.c.number > sa.select(jobs.c.booked).where(jobs.c.id == usage_facts.c.job_id).scalar_subquery()
)
_BATCHES_OF = sa.select(sa.func.min(usage_facts.c.batch)).where(_UNBOOKED)
_LAST_TO_FOLD = (
    sa.select(usage_facts.c.batch)
    .where(usage_facts.c.batch > sa.bindparam("folded"))
    .order_by(usage_facts.c.batch)
    .offset(_FACTS_A_FOLD)
    .limit(1)
)


def _copy_facts() -> sa.Insert:
    facts = attempt_facts(0, attempts.c.job_id.in_(KEYS))
    longest = sa.case(*((facts.c.ended - facts.c.began < n, n) for n in LENGTHS[:-1]), else_=LENGTHS[-1])
    rows = sa.select(facts, sa.bindparam("new_batch"), longest)
    return usage_facts.insert().from_select([*facts.c.keys(), "batch", "longest"], rows)


_COPY_FACTS = _copy_facts()


def record(archive: Transaction, batch: int, job_ids: Sequence[int]) -> None:
    """Once these jobs are copied, and before they leave the Job DB. Repeating it is harmless.

    It replaces what was recorded for these jobs, except before a return from the archive, and under this or
    any later batch number.
    """
    folded = counter(archive, "folded", lock=True)
    earlier = [row[0] for row in archive.rows_in(_BATCHES_OF, job_ids) if row[0] is not None]
    if min([batch, *earlier]) <= folded:
        # The Job DB has gone back to a backup, so the sums hold attempts that are live again.
        archive.execute(usage_sums.delete())
        set_counter(archive, "folded", 0)
    archive.execute(usage_facts.delete().where(usage_facts.c.batch >= batch))
    if earlier:
        archive.change_in(usage_facts.delete().where(_UNBOOKED), job_ids)
    archive.change_in(_COPY_FACTS, job_ids, new_batch=batch)


class Folder:
    """Adds the facts that count to the sums by hour and day. Reports are only slower without it."""

    def __init__(self, db: JobDb, archive: Database) -> None:
        self._db = db
        self._archive = archive
        self._done = 0

    def run_once(self) -> bool:
        archived = self._db.read(lambda tx: counter(tx, "archived"))
        if archived == self._done:
            return False

        def read(tx: Transaction) -> tuple[int, int, Tally]:
            folded = counter(tx, "folded")
            last = min(archived, tx.scalar(_LAST_TO_FOLD, folded=folded) or archived)
            new = usage_facts.c.batch.between(folded + 1, last)
            return folded, last, Tally(LABELS, HOUR).read(tx, usage_facts, _ALWAYS, [new])

        folded, last, hours = self._archive.read(read)
        if folded >= archived:
            self._done = archived
            return False
        days: dict[Key, list[float]] = defaultdict(new_figures)
        for (began, labels), figures in hours.cells.items():
            combine(days[began // DAY * DAY, labels], figures)
        rows = _rows(HOUR, hours.cells) + _rows(DAY, days)

        def save(tx: Transaction) -> None:
            if counter(tx, "folded", lock=True) == folded:  # or another server was quicker
                tx.each(_add_to_sums(tx.is_mysql), rows)
                set_counter(tx, "folded", last)

        self._archive.write(save)
        return True


def _rows(step: int, cells: dict[Key, list[float]]) -> list[dict[str, Any]]:
    names = ("step", "began", "sha256", *LABELS, *FIGURES)
    rows = (
        (step, began, hashlib.sha256(msgspec.json.encode(labels)).hexdigest(), *labels, *figures)
        for (began, labels), figures in cells.items()
    )
    return [dict(zip(names, row, strict=True)) for row in rows]


def _add_to_sums(is_mysql: bool) -> sa.Insert:
    def sums(new: Any, larger: Any) -> dict[str, Any]:
        added = {name: usage_sums.c[name] + new[name] for name in FIGURES}
        return added | {PEAK: larger(usage_sums.c[PEAK], new[PEAK])}

    if is_mysql:
        insert = mysql.insert(usage_sums)
        return insert.on_duplicate_key_update(sums(insert.inserted, sa.func.greatest))
    upsert = sqlite.insert(usage_sums)
    return upsert.on_conflict_do_update(
        index_elements=list(usage_sums.primary_key), set_=sums(upsert.excluded, sa.func.max)
    )
