"""Finds the claims and the results that could be one of some names.

The wide part of that search is made beforehand, as a survey. Under the lock only what is new is left.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.db.counters import counter
from dirac_wms.db.database import KEYS, Transaction, chunks
from dirac_wms.db.tables import catalogue
from dirac_wms.db.tables.data_tables import claims, producers
from dirac_wms.services.common.steps import CHUNK, QUERY_COST, Read, Steps, at_once, within
from dirac_wms.services.data.file_search import RESULTS, scan_files
from dirac_wms.services.data.output_names.naming import Producer
from dirac_wms.services.data.output_names.producers import holds
from dirac_wms.services.data.pattern_sets import LAST, PatternSet


class ClaimKind(StrEnum):
    NAME = "name"
    GLOB = "glob"  # within one folder
    OUTLINE = "outline"  # of a campaign's names, until they are listed
    STALE = "stale"  # a result of superseded input or parts, which the job is to remove


# Subqueries, since a planner may choose to drive a join from the producers.
def of_producer(column: sa.ColumnElement[Any]) -> sa.ScalarSelect[Any]:
    return sa.select(column).where(producers.c.job_id == claims.c.root_id).scalar_subquery()


IN_FORCE = sa.select(claims).where(~holds(claims.c.taken_by), of_producer(~holds(producers.c.taken_by)))
OF_OTHERS = IN_FORCE.where(claims.c.root_id != sa.bindparam("root"))
_PAGE = 250
_NAME = sa.bindparam("last_name", type_=claims.c.name.type)
_LISTED = OF_OTHERS.where(claims.c.kind != ClaimKind.OUTLINE.value)
_NAMED = _LISTED.where(claims.c.name.in_(KEYS))
_NEW_CLAIMS = _LISTED.where(claims.c.number > sa.bindparam("since"))
_NEW_RESULTS = sa.select(catalogue.c.name, catalogue.c.job_id).where(
    catalogue.c.id > sa.bindparam("since"), RESULTS
)
_RESULTS_OF = sa.select(catalogue.c.name).where(catalogue.c.job_id.in_(KEYS))
_LAST_FILE = sa.select(sa.func.max(catalogue.c.id))

# Takes claims, each with the names and patterns that it overlaps. If it returns true, the scan ends.
Visit = Callable[[list[tuple[Any, list[str]]]], object]


def glob_starts(name: str) -> list[str]:
    """How a glob in the same folder could start, if it is to overlap this name or pattern."""
    start = logical_names.fixed_start(name)
    return [start[:end] for end in range(start.rindex("/") + 1, len(start) + 1)]


def overlaps(patterns: PatternSet, rows: Sequence[Any]) -> Steps[list[tuple[Any, list[str]]]]:
    found = []
    for row in rows:
        if matching := (yield from patterns.overlapping(row.name)):
            found.append((row, matching))
    return found


class ClaimScan:
    """Of some of the claims: the globs that overlap a set's names, and all that overlap its patterns."""

    def __init__(self, which: sa.Select[Any]) -> None:
        self.globs = which.where(claims.c.kind == ClaimKind.GLOB.value, claims.c.start.in_(KEYS))
        # From the end, since those jobs tend to finish last, and so waiting for them takes few checks.
        self._below = (
            which.where(claims.c.name.between(sa.bindparam("start"), _NAME))
            .where((claims.c.name < _NAME) | (claims.c.job_id < sa.bindparam("last_job")))
            .order_by(claims.c.name.desc(), claims.c.job_id.desc())
            .limit(_PAGE)
        )

    def run(self, read: Read, patterns: PatternSet, visit: Visit, **values: object) -> Steps[None]:
        def page(query: sa.Select[Any], **more: object) -> Steps[tuple[Sequence[Any], object]]:
            rows = read(lambda tx: tx.rows(query, **values, **more))
            yield QUERY_COST + 4 * len(rows)
            found = yield from overlaps(patterns, rows)
            return rows, any(visit(list(some)) for some in chunks(found, _PAGE))

        starts: set[str] = set()
        for start in (*patterns.names, *(each.start for each in patterns.ranges)):
            starts.update(some := glob_starts(start))
            yield 1 + len(some) // 10
        for keys in chunks(list(starts.difference(each.start for each in patterns.ranges)), CHUNK):
            if (yield from page(self.globs, keys=keys))[1]:
                return
        for each in patterns.ranges:
            name, job_id = each.start + LAST, 0
            while True:
                rows, is_enough = yield from page(
                    self._below, start=each.start, last_name=name, last_job=job_id
                )
                if is_enough:
                    return
                if len(rows) < _PAGE:
                    break
                name, job_id = rows[-1].name, rows[-1].job_id


RIVALS = ClaimScan(_LISTED)


@dataclass(frozen=True, slots=True)
class Survey:
    """What overlapped some output names, other than by being equal, as of two marks."""

    written: frozenset[str]
    patterns: PatternSet
    last_claim: int
    last_file: int
    claims: frozenset[tuple[int, str]]
    results: list[str]


def survey(read: Read, producer: Producer, names: Sequence[str]) -> Steps[Survey]:
    """A result that comes meanwhile was a claim that this sees, or else it is newer than the marks."""
    marks = read(lambda tx: (counter(tx, "claims"), tx.scalar(_LAST_FILE) or 0))
    patterns, found = (yield from PatternSet.of(names)), set[tuple[int, str]]()
    yield from RIVALS.run(
        read,
        patterns,
        lambda some: found.update((row.job_id, row.name) for row, _ in some),
        root=producer.job_id,
    )
    results = yield from matched_results(read, producer, patterns)
    return Survey(frozenset(names), patterns, *marks, frozenset(found), results)


def matched_results(read: Read, producer: Producer, patterns: PatternSet) -> Steps[list[str]]:
    """What other submissions made. A file that a user put may well be input, and never a result."""
    rows: list[Any] = []
    yield from scan_files(read, patterns, RESULTS, lambda row, _: rows.append(row))
    return [row.name for row in rows if not producer.has(row.job_id)]


def in_the_way(
    tx: Transaction, producer: Producer, names: Sequence[str], earlier: Survey | None
) -> tuple[list[Any], list[str]]:
    """Other submissions' claims that could be one of these names, and their results that the globs match.

    Claims are read before files, since one transaction turns the former into the latter.
    """
    root, usable = producer.job_id, earlier if earlier and earlier.written.issubset(names) else None
    rivals, surveys = tx.rows_in(_NAMED, names, root=root), [usable] if usable else []
    if usable:
        near = claims.c.name.startswith(logical_names.shared_folder(usable.written), autoescape=True)
        rows = tx.rows(_NEW_CLAIMS.where(near), root=root, since=usable.last_claim)
        rivals += (row for row, _ in at_once(overlaps(usable.patterns, rows)))
    # Names with the job's id in them weren't known before.
    if rest := [name for name in names if not (usable and name in usable.written)]:
        surveys.append(at_once(survey(within(tx), producer, rest)))
    keys = {key for each in surveys for key in each.claims}
    rows = tx.rows_in(_NAMED, list({name for _, name in keys}), root=root)
    rivals += (row for row in rows if (row.job_id, row.name) in keys)
    results = [name for each in surveys for name in each.results]
    if usable and usable.patterns.ranges:
        # On MySQL the file of a claim that was seen may have had its id before the mark.
        rows = tx.rows_in(_RESULTS_OF, list({job_id for job_id, _ in usable.claims}))
        rows += (row for row in tx.rows(_NEW_RESULTS, since=usable.last_file) if not producer.has(row.job_id))
        results += (row.name for row, _ in at_once(overlaps(usable.patterns, rows)))
    return rivals, results
