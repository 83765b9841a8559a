"""Finds results of the same name and place that were made from the same files or events, however grouped."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import catalogue
from dirac_wms.db.tables.data_tables import covers
from dirac_wms.services.data import replicas
from dirac_wms.services.data.output_names.naming import IN_A_BLOCK, Cover, Namer, event_key, lies_under
from dirac_wms.services.data.output_names.producers import final_merges, merged_by, originals
from dirac_wms.services.data.output_names.sample_merges import merges_of_parts
from dirac_wms.services.jobdb import samples

_OTHERS = sa.select(covers).where(
    covers.c.outline == sa.bindparam("outline"), covers.c.root_id != sa.bindparam("root")
)
_OF_FILES = _OTHERS.where(covers.c.start.in_(KEYS))
_OF_EVENTS = _OTHERS.where(covers.c.start.between(sa.bindparam("low"), sa.bindparam("high")))
_OF_GONE_FILES = _OF_EVENTS.where(~sa.exists().where(catalogue.c.name == covers.c.start))
_OF_ROOT = sa.select(covers).where(covers.c.root_id == sa.bindparam("root"))
_OWN = _OF_ROOT.where(covers.c.outline == sa.bindparam("outline"))
_OWN_AT = _OWN.where(covers.c.start == sa.bindparam("at"))
_OWN_BEFORE = _OWN.where(covers.c.start <= sa.bindparam("at")).order_by(covers.c.start.desc()).limit(1)
_WIDEST = sa.select(sa.func.max(covers.c.events)).where(covers.c.outline == sa.bindparam("outline"))
_OF_JOBS = sa.select(covers).where(covers.c.job_id.in_(KEYS))
DROP_COVERS = covers.delete().where(covers.c.job_id.in_(KEYS))

# Whether the whole submission covers all that this does.
Extent = Callable[[Cover], bool]


def as_cover(row: Any) -> Cover:
    return Cover(row.outline, row.start, row.job_id, row.events)


def covers_of(tx: Transaction, job_ids: Sequence[int]) -> list[Cover]:
    return [as_cover(row) for row in tx.rows_in(_OF_JOBS, job_ids)]


def made_from(tx: Transaction, job_ids: Iterable[int]) -> list[Cover]:
    """Their covers, where a final merge has those of all its subjobs, in earlier parts of its sample too."""
    wanted = sorted(set(job_ids))
    found = covers_of(tx, wanted)
    for merge_id, merged in merged_by(tx, wanted).items():
        rows = tx.rows(_among(_OF_ROOT, merged.job_ids), root=merged.root_id)
        for part in samples.earlier_parts(tx, merged.root_id):
            rows = [*rows, *tx.rows(_OF_ROOT, root=part)]
        found += (as_cover(row)._replace(job_id=merge_id) for row in rows)
    return [cover for cover in found if not cover.is_marker]


def _among(query: sa.Select[Any], job_ids: range | None) -> sa.Select[Any]:
    if job_ids is None:
        return query
    return query.where(covers.c.job_id.between(job_ids.start, job_ids.stop - 1), covers.c.start != IN_A_BLOCK)


def extent_of_rerun(
    tx: Transaction, root_id: int, own: Sequence[Cover], block: range | None = None
) -> Extent:
    """For one job that runs again, with the covers `own`. `block` has its value's or node's subjobs.

    Its campaign replaces an earlier submission's result together. But a later submission may have replaced
    what its siblings made, so this job must cover that one's result by itself.
    """
    own = [cover for cover in own if not cover.is_marker]

    def in_campaign(outline: str, cover: Cover) -> bool:
        if not cover.events:
            return bool(tx.row(_among(_OWN_AT, block), root=root_id, outline=outline, at=cover.start))
        ends = cover.span[0], cover.span[-1]
        # Until a split has been measured, its parent covers all its events.
        if whole := [each.span for each in covers_of(tx, [root_id]) if each.events]:
            return all(end in whole[0] for end in ends)
        before = _among(_OWN_BEFORE, block)
        rows = (tx.row(before, root=root_id, outline=outline, at=event_key(end)) for end in ends)
        return all(
            row and row.events and end in as_cover(row).span for row, end in zip(rows, ends, strict=True)
        )

    starts = {cover.start for cover in own}

    def has(cover: Cover) -> bool:
        one = tx.row(_among(_OF_ROOT, block).limit(1), root=root_id)
        if not one or as_cover(one).is_node:
            return True
        if not own or cover.job_id < root_id:
            return in_campaign(one.outline, cover)
        if cover.events and own[0].events:
            return cover.span[0] in own[0].span and cover.span[-1] in own[0].span
        return cover.start in starts

    return has


def merged_results(tx: Transaction, rows: Sequence[Any]) -> list[replicas.DataFile]:
    """The merged files that the jobs of these rows went into, those of later parts of a sample too."""
    later = merges_of_parts(tx, samples.later_parts(tx, {row.root_id for row in rows}))
    return replicas.files_made_by(tx, [*final_merges(tx, rows), *later])


def left_out(tx: Transaction, job_ids: Iterable[int], extent: Extent) -> tuple[list[Cover], set[str]]:
    """What these jobs cover beyond the extent, and the files among it that a user has removed.

    A file that ReplaceOutput has superseded is no loss.
    """
    left = [
        c
        for c in made_from(tx, job_ids)
        if not (extent(c) or (c.is_file and logical_names.is_pattern(c.start)))
    ]
    inputs = {cover.start for cover in left if cover.is_file}
    gone = inputs - replicas.files_named(tx, inputs).keys()
    superseded = replicas.superseded_among(tx, gone)
    return [cover for cover in left if cover.start not in superseded], gone - superseded


def stale_results(tx: Transaction, namer: Namer) -> list[str]:
    """In the place of a split by files, the results of files that its patterns match but that are gone.

    Without ReplaceOutput those of removed files don't count, so that new input can follow what is cleaned up.
    """
    rows: list[Any] = []
    for outline in namer.covered_outlines:
        for pattern in namer.input_patterns:
            low = logical_names.fixed_start(pattern)
            near = tx.rows(
                _OF_GONE_FILES, outline=outline, root=namer.root_id, low=low, high=f"{low}\U0010ffff"
            )
            rows += (row for row in near if logical_names.matches(pattern, row.start))
    if not namer.description.replaces_output:
        superseded = replicas.superseded_among(tx, {row.start for row in rows})
        rows = [row for row in rows if row.start in superseded]
    return [file.name for files in results_of(tx, rows).values() for file in files]


def is_redone(tx: Transaction, name: str, job_id: int, root_id: int) -> bool:
    """Whether other results stand for this file of that job, which is gone."""
    own = [cover for cover in covers_of(tx, [job_id]) if lies_under(cover.outline, name)]
    # Its other files may be standing too, made by itself or by a remake.
    makers = originals(tx, [job_id, *results_of(tx, overlapping(tx, root_id, own))])
    return len(set(makers.values())) > 1 or bool(replicas.superseded_among(tx, [name]))


def overlapping(tx: Transaction, root_id: int, own: Sequence[Cover]) -> list[Any]:
    """The rows of other submissions that share a file or an event with one of these."""
    by_outline = defaultdict(list)
    for cover in (cover for cover in own if not cover.is_marker):
        by_outline[cover.outline].append(cover)
    found = []
    for outline, some in by_outline.items():
        if not some[0].events:
            found += tx.rows_in(_OF_FILES, [cover.start for cover in some], outline=outline, root=root_id)
        elif widest := tx.scalar(_WIDEST, outline=outline):
            spans = sorted((cover.span for cover in some), key=lambda span: span.start)
            low, high = event_key(spans[0].start - widest), event_key(spans[-1].stop)
            for row in tx.rows(_OF_EVENTS, outline=outline, root=root_id, low=low, high=high):
                other = as_cover(row).span
                before = bisect_right(spans, other[-1], key=lambda span: span.start)
                if before and spans[before - 1].stop > other.start:
                    found.append(row)
    return found


def results_of(tx: Transaction, rows: Sequence[Any]) -> dict[int, list[replicas.DataFile]]:
    """By job, its files in the catalogue that the outlines of these rows match."""
    outlines, found = defaultdict(set), defaultdict(list)
    for row in rows:
        outlines[row.job_id].add(row.outline)
    for file in replicas.files_made_by(tx, list(outlines)):
        if any(lies_under(outline, file.name) for outline in outlines[file.job_id]):
            found[file.job_id].append(file)
    return dict(found)
