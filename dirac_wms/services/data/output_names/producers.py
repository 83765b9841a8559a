"""The submissions that write catalogue files, and how far they have got."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core.states import FINAL, State
from dirac_wms.db.counters import counter
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import catalogue, jobs
from dirac_wms.db.tables.data_tables import block_merges, claims, covers, input_pins, producers
from dirac_wms.services.data.output_names.naming import Merged, Producer

_THESE = producers.c.job_id.in_(KEYS)
_STATES = sa.select(jobs.c.id, jobs.c.state).where(jobs.c.id.in_(KEYS))
_ANY_FILE = (
    sa.select(catalogue.c.id)
    .where(catalogue.c.job_id.between(sa.bindparam("first"), sa.bindparam("last")))
    .limit(1)
)
_TAKER = producers.alias("taker")
_ANY_GAP = (
    sa.select(claims.c.job_id)
    .where(claims.c.root_id == sa.bindparam("root"))
    .where(~sa.exists().where(_TAKER.c.job_id == claims.c.taken_by, _TAKER.c.wrote))
    .limit(1)
)
_PRODUCERS = sa.select(*producers.c[Producer._fields])
_MERGED = _PRODUCERS.where(producers.c.merge_id.in_(KEYS))
_OF_BLOCKS = sa.select(block_merges).where(block_merges.c.merge_id.in_(KEYS))
_BLOCKS_OF = sa.select(block_merges).where(block_merges.c.root_id.in_(KEYS))
_REMAKES = sa.select(producers.c.job_id, producers.c.repeats).where(producers.c.repeats.is_not(None))
_CLAIMANTS = sa.select(claims.c.job_id).where(claims.c.job_id.in_(KEYS)).distinct()
DROP_CLAIMS = claims.delete().where(claims.c.job_id.in_(KEYS))


class Member(NamedTuple):
    """A job, made or not, and the submission that it belongs to."""

    job_id: int
    root_id: int


def holds(taken_by: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
    """Whether that submission keeps what it has taken over. It doesn't once it has ended with no result."""
    is_alive = sa.exists().where(
        jobs.c.id == _TAKER.c.job_id, jobs.c.state != State.FAILED.value, jobs.c.state != State.KILLED.value
    )
    keeps = _TAKER.c.wrote | ((_TAKER.c.taken_by == 0) & is_alive.correlate_except(jobs))
    return (taken_by != 0) & sa.exists().where(_TAKER.c.job_id == taken_by, keeps).correlate_except(_TAKER)


def load_producers(tx: Transaction, root_ids: Iterable[int]) -> dict[int, Producer]:
    rows = tx.rows_in(_PRODUCERS.where(_THESE), list(set(root_ids)))
    return {row.job_id: Producer(*row) for row in rows}


def originals(tx: Transaction, job_ids: Iterable[int]) -> dict[int, int]:
    """For each, the job that it repeats if it is a remake, or else itself."""
    own = {job_id: job_id for job_id in job_ids}
    return own | dict(tx.rows_in(_REMAKES.where(_THESE), list(own)))


def with_remakes(tx: Transaction, job_ids: Sequence[int]) -> list[int]:
    remakes = tx.rows_in(_REMAKES.where(producers.c.repeats.in_(KEYS)), job_ids)
    return [*job_ids, *(row.job_id for row in remakes)]


def with_claims(tx: Transaction, job_ids: Sequence[int]) -> set[int]:
    """Those that are still to write."""
    return {row.job_id for row in tx.rows_in(_CLAIMANTS, job_ids)}


def merged_by(tx: Transaction, job_ids: Iterable[int]) -> dict[int, Merged]:
    """For those that are final merges or remakes of such, what they are made from."""
    first = originals(tx, job_ids)
    ids = list(set(first.values()))
    merges = {r.merge_id: Merged(r.job_id, range(r.first_id, r.merge_id)) for r in tx.rows_in(_MERGED, ids)}
    merges |= {row.merge_id: _merged(row) for row in tx.rows_in(_OF_BLOCKS, ids)}
    return {job_id: merges[original] for job_id, original in first.items() if original in merges}


def _merged(row: Any) -> Merged:
    return Merged(row.root_id, range(row.first_id, row.last_id + 1))


def final_merges(tx: Transaction, members: Sequence[Any]) -> list[int]:
    """Above these Members, or rows with their fields: those that have OutputData, and their remakes."""
    root_ids, job_ids = {each.root_id for each in members}, {each.job_id for each in members}
    ids = [each.merge_id for each in load_producers(tx, root_ids).values() if each.merge_id]
    blocks = tx.rows_in(_BLOCKS_OF, list(root_ids))
    ids += (row.merge_id for row in blocks if any(map(_merged(row).job_ids.__contains__, job_ids)))
    return with_remakes(tx, ids)


def save_block_merges(tx: Transaction, merges: Mapping[int, Merged]) -> None:
    tx.change_in(block_merges.delete().where(block_merges.c.merge_id.in_(KEYS)), list(merges))
    rows = [
        {"merge_id": merge_id, "root_id": root_id, "first_id": ids[0], "last_id": ids[-1]}
        for merge_id, (root_id, ids) in merges.items()
    ]
    tx.insert(block_merges, rows)


def in_one_submission(tx: Transaction, first_id: int, last_id: int) -> bool:
    """Whether one campaign is known to have all the jobs from the first to the last."""
    root_id = sa.select(covers.c.root_id).where(covers.c.job_id == first_id).limit(1).scalar_subquery()
    return last_id <= (tx.scalar(sa.select(producers.c.last_id).where(producers.c.job_id == root_id)) or 0)


def note_written(tx: Transaction, root_id: int) -> None:
    tx.change_in(producers.update().where(_THESE), [root_id], wrote=True)


def note_closed(tx: Transaction, closed: Producer) -> None:
    """For a campaign that has stopped growing."""
    values = {"last_id": closed.last_id, "merge_id": closed.merge_id}
    tx.change_in(producers.update().where(_THESE), [closed.job_id], **values)


def save_producer(tx: Transaction, producer: Producer) -> None:
    tx.change_in(producers.delete().where(_THESE), [producer.job_id])
    tx.insert(producers, [producer._asdict()])


def states_of(tx: Transaction, rows: Sequence[Any]) -> dict[int, State]:
    """For Members, or rows with their fields, the states of both.

    A subjob that isn't made yet has its parent's. An archived job has rows only if it didn't succeed.
    """
    ids = list({job_id for row in rows for job_id in (row.job_id, row.root_id)})
    states = {row.id: State(row.state) for row in tx.rows_in(_STATES, ids)}
    archived_id = counter(tx, "archived_id") if len(states) < len(ids) else 0
    for row in rows:
        # One that is neither here nor archived is being registered by this very transaction.
        root = states.setdefault(row.root_id, State.FAILED if row.root_id <= archived_id else State.READY)
        states.setdefault(
            row.job_id, {State.KILLED: root}.get(root, State.FAILED) if root in FINAL else State.READY
        )
    return states


def has_results(tx: Transaction, producer: Producer) -> bool:
    """Whether any file of its jobs is in the catalogue."""
    return bool(tx.row(_ANY_FILE, first=producer.first_id, last=producer.last_id))


def note_archived(tx: Transaction, gone: Sequence[Any]) -> None:
    """For jobs that leave the Job DB, as rows with an `id` and a `state`. A gap in a result stays known."""
    states = {row.id: row.state for row in gone}
    tx.change_in(input_pins.delete().where(input_pins.c.job_id.in_(KEYS)), list(states))
    tx.change_in(DROP_CLAIMS, [job_id for job_id, state in states.items() if state == State.OUTPUTREADY])
    for root_id, producer in load_producers(tx, states).items():
        has_gaps = tx.row(_ANY_GAP, root=root_id)
        is_withdrawn = not producer.wrote and (states[root_id] == State.KILLED or producer.taken_by)
        if is_withdrawn or not (has_gaps or has_results(tx, producer)):
            tx.execute(claims.delete().where(claims.c.root_id == root_id))
            # A file that was written and removed can come back by `remake`.
            if not producer.wrote:
                for table in (covers, block_merges):
                    tx.execute(table.delete().where(table.c.root_id == root_id))
                tx.change_in(producers.delete().where(_THESE), [root_id])
