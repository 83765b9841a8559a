"""Lets one unfinished submission at a time have a logical name, and refuses a name that is taken."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.core.errors import Conflict
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.counters import counter, set_counter
from dirac_wms.db.database import CHUNK_ROWS, KEYS, Transaction
from dirac_wms.db.tables import jobs
from dirac_wms.db.tables.data_tables import claims, covers, producers
from dirac_wms.services.common.steps import at_once, within
from dirac_wms.services.data import groups, replicas
from dirac_wms.services.data.output_names.claim_search import (
    IN_FORCE,
    OF_OTHERS,
    RIVALS,
    ClaimKind,
    glob_starts,
    in_the_way,
    matched_results,
    of_producer,
)
from dirac_wms.services.data.output_names.coverage import (
    DROP_COVERS,
    Extent,
    as_cover,
    covers_of,
    left_out,
    made_from,
    merged_results,
    overlapping,
    results_of,
)
from dirac_wms.services.data.output_names.naming import Batch, Producer, lies_under
from dirac_wms.services.data.output_names.producers import (
    DROP_CLAIMS,
    has_results,
    holds,
    load_producers,
    merged_by,
    originals,
    save_block_merges,
    save_producer,
    states_of,
)
from dirac_wms.services.data.output_names.sample_merges import other_merges
from dirac_wms.services.data.pattern_sets import PatternSet
from dirac_wms.services.data.writable_names import require_writable
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import Ledger
from dirac_wms.services.jobdb.remake_record import RemakeRecord
from dirac_wms.wire.staging import PARTS_SUFFIX

_NAMED = OF_OTHERS.where(claims.c.name.in_(KEYS))
_WITHIN = OF_OTHERS.where(claims.c.name.between(sa.bindparam("low"), sa.bindparam("high")))
# A submission that was killed before it wrote anything is in nobody's way.
_IS_KILLED = sa.exists().where(jobs.c.id == claims.c.root_id, jobs.c.state == State.KILLED.value)
_ANY_WITHIN = _WITHIN.where(~_IS_KILLED | of_producer(producers.c.wrote)).limit(1)
_OF_JOBS = sa.select(claims).where(claims.c.job_id.in_(KEYS))
_OPEN_OF_JOBS = IN_FORCE.where(claims.c.job_id.in_(KEYS), claims.c.kind != ClaimKind.STALE.value)
_ONE = (claims.c.job_id == sa.bindparam("job"), claims.c.name == sa.bindparam("gap"))
_DROP_ONE = claims.delete().where(*_ONE)
_TAKE_ONE = claims.update().where(*_ONE).values(taken_by=sa.bindparam("taker"))
_IS_OUTLINED = sa.exists().where(
    claims.c.job_id == producers.c.job_id, claims.c.kind == ClaimKind.OUTLINE.value
)
_UNWRITTEN = sa.select(producers.c.job_id, _IS_OUTLINED).where(
    producers.c.job_id.in_(KEYS), ~producers.c.wrote
)
_HOLDS = sa.select(holds(sa.bindparam("taker", type_=claims.c.taken_by.type)))
_ELSEWHERE = "write to another OutputPath (%j there stands for the job's id)"
_RENAME = "give this job's output another name, as with %(FirstEvent)s or another OutputPath"


class Takeover(NamedTuple):
    """What some jobs take the place of."""

    gaps: list[Any]  # claims of jobs that have ended
    submissions: set[int]
    merged: list[str]  # files that would be stale


def check(tx: Transaction, producer: Producer, batch: Batch, extent: Extent) -> Takeover:
    """Raises NotPermitted if a name is in another's folder, and Conflict if it is taken."""
    written = [name for _, name in batch.names]
    require_writable(tx, producer.owner, producer.owner_group, written, batch.outlines)
    covering = _by_group(tx, producer, overlapping(tx, producer.job_id, batch.covers))[0]
    first = originals(tx, (row.job_id for row in covering))
    covering = [row for row in covering if not producer.has(first[row.job_id])]
    merged = [file.name for file in merged_results(tx, covering)] if batch.drops_merged else []
    merged += _left_in_parts(tx, producer, batch)
    names = written + batch.stale + merged
    claimed, matched = in_the_way(tx, producer, names, batch.survey)
    last_id = batch.names[-1][0] if batch.names else 0
    of_sample = other_merges(tx, producer, last_id, batch.sample_id).job_ids
    rivals, foreign = _by_group(tx, producer, [row for row in claimed if row.job_id not in of_sample])
    alike = _claims_under(tx, covering)
    alike_named = _by_group(tx, producer, tx.rows_in(_NAMED, batch.outlines, root=producer.job_id))[0]
    outlined = [row for row in alike_named if row.kind == ClaimKind.OUTLINE]
    states = states_of(tx, [*rivals, *foreign, *alike, *outlined])
    for row in (row for row in foreign if states[row.job_id] not in FINAL):
        raise _foreign(producer, names, row.name)
    for row in (row for row in rivals if states[row.job_id] not in FINAL):
        raise _busy(tx, row, extent, f"the output {row.name} is taken: job {row.root_id} will write it")
    for row in (row for row in alike if states[row.job_id] not in FINAL):
        cover = next(as_cover(each) for each in covering if each.job_id == row.job_id)
        what = f"job {row.root_id} will make {cover.outline} from {cover.in_words()} too"
        raise _busy(tx, row, extent, f"{what}, which would count twice")
    _check_results(tx, producer, names, matched, covering, extent, of_sample)
    ended = [
        row for row in [*rivals, *alike, *outlined] if states[row.job_id] in (State.FAILED, State.KILLED)
    ]
    whole = _abandoned(tx, ended, states)
    gaps = {(row.job_id, row.name): row for row in ended if row.root_id not in whole}
    _check_gaps(tx, dict(gaps.keys()), extent)
    return Takeover(list(gaps.values()), whole, merged)


def claim(ledger: Ledger, producer: Producer, batch: Batch, extent: Extent) -> None:
    """Raises Conflict before it changes anything."""
    ledger.exclude_others()
    tx = ledger.tx
    gaps, whole, merged = check(tx, producer, batch, extent)
    tx.each(_TAKE_ONE, [{"job": row.job_id, "gap": row.name, "taker": producer.job_id} for row in gaps])
    tx.change_in(
        producers.update().where(producers.c.job_id.in_(KEYS)), sorted(whole), taken_by=producer.job_id
    )
    record(tx, producer, replace(batch, stale=batch.stale + merged))
    # A job that waits for one of these may be what they in turn wait for.
    ledger.signal(name for _, name in batch.names)


def record(tx: Transaction, producer: Producer, batch: Batch) -> None:
    """Unchecked, and in place of what these jobs had."""
    root_id = producer.job_id
    kinds = {
        (job_id, name): ClaimKind.GLOB if logical_names.is_pattern(name) else ClaimKind.NAME
        for job_id, name in batch.names
    }
    kinds = {(root_id, outline): ClaimKind.OUTLINE for outline in batch.outlines} | kinds
    kinds = {(batch.names[0][0], name): ClaimKind.STALE for name in batch.stale} | kinds
    job_ids = sorted({job_id for job_id, _ in kinds} | {cover.job_id for cover in batch.covers})
    tx.change_in(DROP_CLAIMS, job_ids)
    tx.change_in(DROP_COVERS, job_ids)
    starts = {
        name: logical_names.fixed_start(name)
        for (_, name), kind in kinds.items()
        if kind in (ClaimKind.GLOB, ClaimKind.OUTLINE)
    }
    set_counter(tx, "claims", number := counter(tx, "claims", lock=True) + 1)
    rows = [
        {"job_id": job_id, "name": name, "kind": kind.value, "start": starts.get(name)}
        for (job_id, name), kind in kinds.items()
    ]
    tx.insert(claims, rows, root_id=root_id, taken_by=0, number=number)
    tx.insert(covers, [{**cover._asdict(), "root_id": root_id} for cover in dict.fromkeys(batch.covers)])
    save_block_merges(tx, batch.merges)


def note_remake(ledger: Ledger, job: Job, remake: RemakeRecord) -> None:
    """Patterns wait for it. It takes no name from anybody, since it only mends lost files."""
    if remake.files:
        ledger.exclude_others()
        tx = ledger.tx
        who = job.owner, job.owner_group
        producer = Producer(job.id, *who, job.id, job.id, None, False, repeats=remake.job_id)
        save_producer(tx, producer._replace(wrote=has_results(tx, producer)))
        same = [cover._replace(job_id=job.id) for cover in covers_of(tx, [remake.job_id])]
        record(tx, producer, Batch([(job.id, name) for name in remake.files], same))


def successor(tx: Transaction, producer: Producer, job_id: int) -> int:
    """The submission that took this job's place while it was ended, and has results or still may. Or 0."""
    takers = {row.taken_by for row in tx.rows_in(_OF_JOBS, [job_id])} | {producer.taken_by}
    return next((taker for taker in sorted(takers - {0}) if tx.scalar(_HOLDS, taker=taker)), 0)


def stale_names(tx: Transaction, job_id: int) -> list[str]:
    return [row.name for row in tx.rows_in(_OF_JOBS, [job_id]) if row.kind == ClaimKind.STALE]


def require_no_successor(tx: Transaction, producer: Producer, job_id: int) -> None:
    if taker := successor(tx, producer, job_id):
        raise Conflict(f"job {taker} has taken the names of its output since it ended, so it can't run again")


def forget_gaps(tx: Transaction, owner: str | None, pattern: str, after: str) -> tuple[int, str]:
    """Drops some claims of this owner's ended jobs. Returns how many, and the name to go on after, if any."""
    start = logical_names.fixed_start(pattern)
    query = IN_FORCE.where(claims.c.name.between(start, f"{start}\U0010ffff"), claims.c.name > after)
    if owner is not None:
        query = query.where(of_producer(producers.c.owner) == owner)
    rows = tx.rows(query.order_by(claims.c.name).limit(CHUNK_ROWS))
    states = states_of(tx, rows)
    gaps = [
        {"job": row.job_id, "gap": row.name}
        for row in rows
        if states[row.job_id] in (State.FAILED, State.KILLED) and logical_names.matches(pattern, row.name)
    ]
    tx.each(_DROP_ONE, gaps)
    return len(gaps), rows[-1].name if len(rows) == CHUNK_ROWS else ""


def superseded(tx: Transaction, producer: Producer, job_id: int) -> list[replicas.DataFile]:
    """With ReplaceOutput, the earlier results that go when this job's arrive, although their names differ."""
    own = tx.rows_in(_OF_JOBS, [job_id])
    # A merge that leaves a file in parts doesn't write the name that it has claimed.
    is_merge = job_id == producer.merge_id or (not producer.merge_id and merged_by(tx, [job_id]))
    names = [row.name for row in own if is_merge or row.kind in (ClaimKind.GLOB, ClaimKind.STALE)]
    covering = overlapping(tx, producer.job_id, covers_of(tx, [job_id]))
    covered = [file for files in results_of(tx, covering).values() for file in files]
    matched = at_once(matched_results(within(tx), producer, at_once(PatternSet.of(names))))
    found = [*_share_state(tx, producer, names, matched), *covered]
    return [file for file in found if file.job_id and file.owner == producer.owner]


def _by_group(tx: Transaction, producer: Producer, rows: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Claims or covers: those of its owner and group, and others', whose results its patterns never meet."""
    makers = load_producers(tx, (row.root_id for row in rows)).values()
    others = {m.job_id for m in makers if m.owner != producer.owner and m.owner_group != producer.owner_group}
    return [row for row in rows if row.root_id not in others], [row for row in rows if row.root_id in others]


def _foreign(producer: Producer, names: Sequence[str], theirs: str) -> Conflict:
    own = next(name for name in names if logical_names.overlap(name, theirs))
    return Conflict(f"the output {groups.taken_by_another(own, producer.owner_group)}", name=own)


def any_near(tx: Transaction, outlines: Sequence[str]) -> bool:
    """False if no file, and no claim that could stop them, has a name that these could match."""
    for outline in outlines:
        start = logical_names.fixed_start(outline)
        claimed = tx.row(_ANY_WITHIN, root=0, low=start, high=f"{start}\U0010ffff")
        if (
            claimed
            or tx.row(RIVALS.globs, keys=glob_starts(outline), root=0)
            or replicas.any_within(tx, [start])
        ):
            return True
    return False


def _share_state(
    tx: Transaction, producer: Producer, names: Sequence[str], matched: Sequence[str]
) -> list[replicas.DataFile]:
    """Others' files that have these names, and those of the globs' matches that are still results."""
    exact = {name for name in names if not logical_names.is_pattern(name)}
    files = replicas.files_named(tx, exact.union(matched)).values()
    first = originals(tx, (file.job_id for file in files))
    return [f for f in files if (f.job_id or f.name in exact) and not producer.has(first[f.job_id])]


def _left_in_parts(tx: Transaction, producer: Producer, batch: Batch) -> list[str]:
    """The tars that other campaigns' merges made in place of the files that this one's is to make."""
    own = {producer.merge_id, *batch.merges}
    names = [name + PARTS_SUFFIX for job_id, name in batch.names if job_id in own]
    if not names:
        return []
    globs = at_once(PatternSet.of(list(filter(logical_names.is_pattern, names))))
    files = _share_state(tx, producer, names, at_once(matched_results(within(tx), producer, globs)))
    merges = merged_by(tx, (file.job_id for file in files))
    return [file.name for file in files if file.job_id in merges]


def _claims_under(tx: Transaction, covering: Sequence[Any]) -> list[Any]:
    """What the jobs of these covers have yet to write under their outlines."""
    outlines = defaultdict(set)
    for row in covering:
        outlines[row.job_id].add(row.outline)
    rows = tx.rows_in(_OPEN_OF_JOBS, list(outlines))
    return [row for row in rows if any(lies_under(each, row.name) for each in outlines[row.job_id])]


def _abandoned(tx: Transaction, ended: Sequence[Any], states: Mapping[int, State]) -> set[int]:
    """The campaigns that were killed before they wrote anything, or that failed before they were split."""
    roots = {row.root_id for row in ended if states[row.root_id] in FINAL}
    return {
        root_id
        for root_id, is_outlined in tx.rows_in(_UNWRITTEN, sorted(roots))
        if is_outlined or states[root_id] is State.KILLED
    }


def _check_results(
    tx: Transaction,
    producer: Producer,
    names: Sequence[str],
    matched: Sequence[str],
    covering: Sequence[Any],
    extent: Extent,
    of_sample: Container[int],
) -> None:
    """A result is replaced only by a submission that covers all that it was made from, or extends that."""
    try:
        replicas.require_no_clash(tx, names)
    except Conflict as error:
        raise Conflict(f"the output can't be registered: {error.message}", **error.details) from None
    found = [
        (file, f"the output {file.name} exists already")
        for file in _share_state(tx, producer, names, matched)
        if file.job_id not in of_sample
    ]
    for file, _ in (pair for pair in found if not pair[0].readable_by(producer.owner, producer.owner_group)):
        raise _foreign(producer, names, file.name)
    results = results_of(tx, covering)
    for row in (row for row in covering if row.job_id in results):
        file = results[row.job_id][0]
        found.append((file, f"{file.name} holds the result for {as_cover(row).in_words()} already"))
    for file, what in (pair for pair in found if pair[0].owner != producer.owner):
        advice = f"It belongs to {file.owner}, so {_ELSEWHERE}. A relative one lies in your own folder"
        raise _taken(file, what, advice)
    made = {file.job_id: file.name for file, _ in found if file.job_id}
    left, removed = left_out(tx, made, extent)
    for cover in left:
        name = made[cover.job_id]
        if cover.start in removed:
            what = "which has been removed, so this job can't make it again"
            advice = f"To keep it, narrow InputData so that it doesn't match {cover.start}, or {_RENAME}"
        else:
            what = "and this job covers none or only a part of that"
            advice = f"Cover all that it is made from, or {_RENAME}"
        more = " and more" * (len(made_from(tx, [cover.job_id])) > 1)
        raise Conflict(
            f"{name} is made from {cover.in_words()}{more}, {what}. {advice}. "
            "If it can go, `dirac-wms data rm` it",
            name=name,
        )
    for file, what in () if producer.replaces else found:
        raise _taken(
            file, what, f"Set ReplaceOutput = true, remove it with `dirac-wms data rm`, or {_ELSEWHERE}"
        )


def _check_gaps(tx: Transaction, gaps: Mapping[int, str], extent: Extent) -> None:
    """`gaps` has a name by job. A job may well have failed on the input that has been removed."""
    left, removed = left_out(tx, gaps, extent)
    for cover in (cover for cover in left if cover.start not in removed):
        name = gaps[cover.job_id]
        raise Conflict(
            f"job {cover.job_id} ended without making {name} from {cover.in_words()}, and this job would "
            "take its place but covers none or only a part of that. Cover all of that job's work, "
            f"or give it up with `dirac-wms data rm {name}`",
            name=name,
        )


def _taken(file: replicas.DataFile, what: str, advice: str) -> Conflict:
    maker = f", made by job {file.job_id}" if file.job_id else ""
    return Conflict(f"{what}{maker}. {advice}", name=file.name)


def _busy(tx: Transaction, row: Any, extent: Extent, what: str) -> Conflict:
    is_other_work = left_out(tx, [row.job_id], extent)[0]
    way = _RENAME if is_other_work else f"let it end and set ReplaceOutput = true, or {_ELSEWHERE}"
    return Conflict(
        f"{what}. Kill that job if it is yours, or {way}. A relative one lies in your own folder",
        name=row.name,
    )
