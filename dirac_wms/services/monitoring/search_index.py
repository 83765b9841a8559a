"""Says which blocks of job ids hold jobs of a kind, so that a search reads only those.

An index on `jobs` would be written at every match. These marks are written later, by a duty that follows
the history, and a search also looks at the jobs that the history has named since. So it misses nothing.
"""

import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core.limits import NAME_CHARACTERS
from dirac_wms.core.states import State
from dirac_wms.db.counters import counter, set_counter
from dirac_wms.db.database import FORCE_PRIMARY, Transaction, chunks
from dirac_wms.db.tables import history, jobs
from dirac_wms.db.tables.summary_tables import block_labels, job_blocks
from dirac_wms.services.jobdb.counts import replace_rows, site_of
from dirac_wms.services.jobdb.ledger import JobDb

BITS = 8
SIZE = 1 << BITS
INTERVAL_SECONDS = 5
# A search reads this much history in a few milliseconds.
FEW_CHANGES = 2000
_CHANGES_A_PASS = 400_000
_BLOCKS_A_READ = 64
# A pass is followed by a rest this many times as long, which bounds its share of the machine.
_REST, _LONGEST_REST_SECONDS = 100, 30
_SWEEP_SECONDS = 600
_WIDTH = 5

_BLOCK = jobs.c.id.op(">>")(BITS)
_BETWEEN = jobs.c.id.between(sa.bindparam("first"), sa.bindparam("last"))
# Each block, and whether it may have a new job, whose history begins with Ready.
_CHANGED = (
    sa.select(history.c.job_id.op(">>")(BITS), history.c.state == State.READY.value)
    .where(history.c.id > sa.bindparam("after"), history.c.id <= sa.bindparam("last"))
    .with_hint(history, FORCE_PRIMARY, "mysql")
    .distinct()
)
_NEXT_CHANGE = sa.select(sa.func.min(history.c.id)).where(history.c.id > sa.bindparam("after"))
_CAUSE = sa.case(
    (jobs.c.state == State.FAILED.value, sa.func.substr(jobs.c.minor_status, 1, NAME_CHARACTERS)), else_=""
)
_TRAITS = (jobs.c.state, jobs.c.site, jobs.c.owner, jobs.c.job_group, jobs.c.job_type, _CAUSE)
_KINDS = sa.select(_BLOCK, *_TRAITS, jobs.c.parent_id == 0).where(_BETWEEN).distinct()
_LABELS = sa.select(_BLOCK, jobs.c.name, jobs.c.submitted_at).where(_BETWEEN).distinct()
_FIRST_JOB = sa.select(sa.func.min(jobs.c.id)).where(jobs.c.id >= sa.bindparam("first"))
_BLOCKS = sa.select(job_blocks.c.block).order_by(job_blocks.c.block)
_DROPS = [
    table.delete().where(table.c.block.between(sa.bindparam("first"), sa.bindparam("last")))
    for table in (job_blocks, block_labels)
]


class Traits(NamedTuple):
    """What a block's marks tell of its jobs. In a search, an empty one is any."""

    state: str = ""
    site: str = ""  # or SITE/CE
    owner: str = ""
    group: str = ""
    job_type: str = ""
    cause: str = ""
    roots: bool = False  # not subjobs

    def mark(self) -> str:
        """Short hashes side by side. An empty trait has LIKE's wildcards, so a mark is a pattern too."""
        site, ce = site_of(self.site), self.site.partition("/")[2]
        parts = (self.state, site, ce, self.owner, self.group, self.job_type, self.cause[:NAME_CHARACTERS])
        return f"|{'r' if self.roots else '_'}{''.join(map(_hash, parts))}"


@lru_cache(4096)
def _hash(text: str) -> str:
    """Two texts with one hash only make a search read a block in vain."""
    return f"{zlib.crc32(text.encode()):08x}"[:_WIDTH] if text else "_" * _WIDTH


def id_ranges(blocks: Iterable[int]) -> list[tuple[int, int]]:
    """The first and last id of each run of blocks, in order. Long runs are cut."""
    runs: list[list[int]] = []
    for block in sorted(blocks):
        if runs and runs[-1][-1] == block - 1 and len(runs[-1]) < _BLOCKS_A_READ:
            runs[-1].append(block)
        else:
            runs.append([block])
    return [(run[0] * SIZE, (run[-1] + 1) * SIZE - 1) for run in runs]


class Marker:
    """A background duty. Searches are only slower without it."""

    def __init__(self, db: JobDb) -> None:
        self._db = db
        self._rest_until = self._sweep_at = 0.0
        self._archived = 0

    def run_once(self) -> bool:
        if (began := time.monotonic()) < self._rest_until:
            return False
        marked, newest, archived = self._db.read(
            lambda tx: [counter(tx, "marked"), counter(tx, "history"), counter(tx, "archived")]
        )
        if archived != self._archived and began >= self._sweep_at:
            self.sweep()
            self._archived, self._sweep_at = archived, began + _SWEEP_SECONDS
        if newest - marked < FEW_CHANGES:
            return False
        if self.advance() < newest:
            return True
        now = time.monotonic()
        self._rest_until = now + min(_REST * (now - began), _LONGEST_REST_SECONDS)
        return False

    def advance(self) -> int:
        """Marks the blocks that the next stretch of history names, and returns where that ends."""

        def changes(tx: Transaction) -> tuple[int, int, Sequence[Any]]:
            marked, newest = counter(tx, "marked"), counter(tx, "history")
            # Archiving leaves long gaps in the history.
            last = min(newest, (tx.scalar(_NEXT_CHANGE, after=marked) or newest) + _CHANGES_A_PASS)
            return marked, last, tx.rows(_CHANGED, after=marked, last=last)

        def save(tx: Transaction) -> None:
            if counter(tx, "marked", lock=True) == marked:  # or another server was quicker
                replace_rows(tx, job_blocks, marks)
                replace_rows(tx, block_labels, labels)
                set_counter(tx, "marked", last)

        marked, last, changed = self._db.read(changes)
        marks = [_marks(*found) for found in self._by_block(_KINDS, {block for block, _ in changed})]
        grown = {block for block, is_ready in changed if is_ready}
        labels = [_labels(block, rows) for block, rows in self._by_block(_LABELS, grown)]
        self._db.write(save)
        return last

    def sweep(self) -> None:
        """Drops the blocks whose jobs have all been archived."""

        def read(tx: Transaction) -> tuple[int, list[int]]:
            marked, empty, occupied = counter(tx, "marked"), [], -1.0
            for (block,) in tx.rows(_BLOCKS):
                if block > occupied:
                    found = tx.scalar(_FIRST_JOB, first=block * SIZE)
                    occupied = found >> BITS if found else float("inf")
                if block < occupied:
                    empty.append(block)
            return marked, empty

        def drop(tx: Transaction) -> None:
            # A job that was added to one of them since is still named by the history after `marked`.
            if counter(tx, "marked", lock=True) == marked:
                for first, last in id_ranges(empty):
                    for statement in _DROPS:
                        tx.execute(statement, first=first >> BITS, last=last >> BITS)

        marked, empty = self._db.read(read)
        if empty:
            self._db.write(drop)

    def _by_block(self, query: sa.Executable, blocks: set[int]) -> Iterator[tuple[int, list[Any]]]:
        for some in chunks(sorted(blocks), _BLOCKS_A_READ):
            found: dict[int, list[Any]] = defaultdict(list)
            for row in self._db.read(partial(_rows_of, query, some)):
                found[row[0]].append(row)
            yield from found.items()


def mark_returned(tx: Transaction, job_ids: Iterable[int]) -> None:
    """For jobs that have come back from the archive, whose history is old."""
    counter(tx, "marked", lock=True)
    for block in sorted({job_id >> BITS for job_id in job_ids}):
        replace_rows(tx, job_blocks, [_marks(block, _rows_of(_KINDS, [block], tx))])
        replace_rows(tx, block_labels, [_labels(block, _rows_of(_LABELS, [block], tx))])


def _marks(block: int, rows: list[Any]) -> dict[str, Any]:
    return {"block": block, "marks": "".join(Traits(*row[1:]).mark() for row in rows)}


def _rows_of(query: sa.Executable, blocks: Iterable[int], tx: Transaction) -> list[Any]:
    return [row for first, last in id_ranges(blocks) for row in tx.rows(query, first=first, last=last)]


def _labels(block: int, rows: list[Any]) -> dict[str, Any]:
    _, names, times = zip(*rows, strict=True)
    return {
        "block": block,
        "earliest": min(times),
        "latest": max(times),
        "names": "\n".join(set(names)).casefold().replace("\0", ""),
    }
