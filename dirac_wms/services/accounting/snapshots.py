"""Takes snapshots of the live attempts' sums, where they are too many to read for each page of the portal."""

import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum
from typing import Any

import sqlalchemy as sa

from dirac_wms.db.counters import counter
from dirac_wms.db.database import CHUNK_ROWS, Transaction, chunks
from dirac_wms.db.tables import attempts, pilots
from dirac_wms.db.tables.summary_tables import live_sums, sum_editions
from dirac_wms.services.accounting.facts import FIGURES, LABELS, attempt_facts, pilot_facts
from dirac_wms.services.accounting.periods import DAY, HOUR, Period
from dirac_wms.services.accounting.tally import Key, Tally, combine, new_figures
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.reader import snapshot

# So many attempts, or pilots, are read one by one in less than a tenth of a second.
FEW = 3000
# A snapshot lasts this many times as long as it took, which bounds its share of the machine.
_REST, SHORTEST_REST_SECONDS = 100, 60
_ALWAYS = Period(0, sys.float_info.max)
_DETAILS = ("parent_id", "cause")
_LATEST = sa.select(sum_editions).order_by(sum_editions.c.made.desc()).limit(1)
_OLDEST_ROWS = (
    sa.select(*live_sums.primary_key)
    .where(live_sums.c.made < sa.bindparam("before"))
    .order_by(*live_sums.primary_key)
    .limit(CHUNK_ROWS)
)
_DROP_ROWS = live_sums.delete().where(
    *(live_sums.c[name] == sa.bindparam(f"its_{name}") for name in ("made", "kind", "step")),
    live_sums.c.began <= sa.bindparam("until"),
)


class SnapshotKind(StrEnum):
    DETAILED = "detailed"
    PLAIN = "plain"  # without parents and causes, and so in far fewer rows
    PILOTS = "pilots"


def kind_for(labels: Collection[str]) -> SnapshotKind:
    return SnapshotKind.DETAILED if any(name in labels for name in _DETAILS) else SnapshotKind.PLAIN


def current(tx: Transaction) -> Any:
    """The latest snapshot, or None if a report can do without."""
    return tx.row(_LATEST) if _are_many(tx) else None


def _are_many(tx: Transaction) -> bool:
    return any(tx.row(sa.select(key).offset(FEW).limit(1)) for key in (attempts.c.job_id, pilots.c.id))


class SnapshotTaker:
    """A background duty. A snapshot is written in chunks, and counts once it is listed."""

    def __init__(self, db: JobDb) -> None:
        self._db = db

    def run_once(self) -> bool:
        def is_due(tx: Transaction) -> bool:
            return _are_many(tx) and not ((latest := tx.row(_LATEST)) and tx.now < latest.due_at)

        if self._db.read(is_due):
            self.publish()
        return False

    def publish(self) -> None:
        def read(tx: Transaction) -> tuple[int, int, Tally, Tally]:
            snapshot(tx)
            archived, now = counter(tx, "archived"), tx.now
            used = Tally(LABELS, HOUR).read(tx, attempt_facts(now, sa.true()), _ALWAYS)
            return int(now * 1000), archived, used, Tally(["site"], HOUR).read(tx, pilot_facts(now), _ALWAYS)

        def enter(tx: Transaction) -> None:
            rest = max(SHORTEST_REST_SECONDS, _REST * (time.monotonic() - began))
            tx.insert_row(sum_editions, made=made, archived=archived, due_at=tx.now + rest)
            tx.execute(sum_editions.delete().where(sum_editions.c.made < made))

        began = time.monotonic()
        made, archived, used, held = self._db.read(read)
        rows = [
            *_rows(made, SnapshotKind.DETAILED, used, LABELS, LABELS),
            *_rows(made, SnapshotKind.PLAIN, used, LABELS, [name for name in LABELS if name not in _DETAILS]),
            *_rows(made, SnapshotKind.PILOTS, held, ["site"], ["site"]),
        ]
        for some in chunks(rows, 500):
            self._db.write(lambda tx: tx.insert(live_sums, some))  # noqa: B023
        self._db.write(enter)
        while self._db.write(lambda tx: _drop_some(tx, made)):
            pass


def _rows(
    made: int, kind: SnapshotKind, hours: Tally, labels: Sequence[str], kept: Sequence[str]
) -> Iterator[dict[str, Any]]:
    places = [labels.index(name) if name in kept else None for name in LABELS]
    blanks = [0 if name == "parent_id" else "" for name in LABELS]
    for step in (HOUR, DAY):
        cells: dict[Key, list[float]] = defaultdict(new_figures)
        for (began, values), figures in hours.cells.items():
            shown = tuple(
                blank if at is None else values[at] for at, blank in zip(places, blanks, strict=True)
            )
            combine(cells[began // step * step, shown], figures)
        for number, ((began, shown), figures) in enumerate(sorted(cells.items())):
            key = {"made": made, "kind": kind.value, "step": step, "began": began, "number": number}
            yield key | dict(zip((*LABELS, *FIGURES), (*shown, *figures), strict=True))


def _drop_some(tx: Transaction, before: int) -> bool:
    last = {row[:3]: row.began for row in tx.rows(_OLDEST_ROWS, before=before)}
    for (made, kind, step), began in last.items():
        tx.execute(_DROP_ROWS, its_made=made, its_kind=kind, its_step=step, until=began)
    return bool(last)
