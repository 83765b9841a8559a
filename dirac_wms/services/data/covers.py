"""Finds results of the same name and place that were made from the same files or events, however grouped."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.db.data_tables import covers
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import catalogue
from dirac_wms.services import replicas
from dirac_wms.services.data.naming import Cover, Namer, event_key
from dirac_wms.services.data.producers import merged_by

_OTHERS = sa.select(covers).where(
    covers.c.outline == sa.bindparam("outline"), covers.c.root_id != sa.bindparam("root")
)
_OF_FILES = _OTHERS.where(covers.c.start.in_(KEYS))
_OF_EVENTS = _OTHERS.where(covers.c.start.between(sa.bindparam("low"), sa.bindparam("high")))
_OF_GONE_FILES = _OF_EVENTS.where(~sa.exists().where(catalogue.c.name == covers.c.start))
_OF_ROOT = sa.select(covers).where(covers.c.root_id == sa.bindparam("root"))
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
    """Their covers, where a final merge has those of its whole campaign."""
    wanted = sorted(set(job_ids))
    found = covers_of(tx, wanted)
    for merge_id, merged in merged_by(tx, wanted).items():
        found += (as_cover(row)._replace(job_id=merge_id) for row in tx.rows(_OF_ROOT, root=merged.job_id))
    return found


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
    own = [cover for cover in covers_of(tx, [job_id]) if logical_names.matches(cover.outline, name)]
    others = covers_of(tx, list(results_of(tx, overlapping(tx, root_id, own))))
    # A job with the very same covers is a remake of its other files.
    is_regrouped = others and {(c.start, c.events) for c in others} != {(c.start, c.events) for c in own}
    return bool(is_regrouped or replicas.superseded_among(tx, [name]))


def overlapping(tx: Transaction, root_id: int, own: Sequence[Cover]) -> list[Any]:
    """The rows of other submissions that share a file or an event with one of these."""
    by_outline = defaultdict(list)
    for cover in own:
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
        if any(logical_names.matches(outline, file.name) for outline in outlines[file.job_id]):
            found[file.job_id].append(file)
    return dict(found)
