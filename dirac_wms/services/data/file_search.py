"""Finds the catalogue's files that match patterns, in one pass and in short transactions."""

from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import catalogue
from dirac_wms.services.common.steps import QUERY_COST, Read, Steps
from dirac_wms.services.data.pattern_sets import LAST, PatternRange, PatternSet

# One query looks at this many names, and returns at most so many.
_WINDOW, _PAGE = 5000, 1000
_AHEAD = (
    catalogue.c.name.between(sa.bindparam("start"), sa.bindparam("last")),
    catalogue.c.name != sa.bindparam("after"),
)
_NAMES = sa.select(catalogue.c.name).where(*_AHEAD).order_by(catalogue.c.name).limit(1)
FOUND = tuple(catalogue.c["name", "id", "job_id"])
_FILES = sa.select(*FOUND).where(*_AHEAD).order_by(catalogue.c.name).limit(_PAGE)
ANY_FILE = sa.true()
RESULTS = catalogue.c.job_id != 0


def readable_by(owner: str, group: str) -> sa.ColumnElement[bool]:
    return (catalogue.c.owner == owner) | (catalogue.c.owner_group == group)


def scan_files(
    read: Read,
    patterns: PatternSet,
    which: sa.ColumnElement[bool],
    visit: Callable[[Any, list[str]], object],
    after: str = "",
    comparisons: int = 1,
) -> Steps[None]:
    """Gives `visit` each match's `name`, `id` and `job_id`, in order, with the patterns that match it.

    If that returns true, the scan goes on to the next range of patterns. `comparisons` is how many `which`
    makes for each file.
    """
    for each in patterns.ranges:
        yield from _scan_range(read, each, which, visit, after, comparisons)


def _scan_range(
    read: Read,
    each: PatternRange,
    which: sa.ColumnElement[bool],
    visit: Callable[[Any, list[str]], object],
    after: str,
    comparisons: int = 1,
) -> Steps[None]:
    patterns = PatternSet((), [each])
    query = _FILES.where(which, *([catalogue.c.name.endswith(each.end, autoescape=True)] if each.end else []))
    window_end = _NAMES.offset(max(_WINDOW // comparisons - 1, 0))

    def page(tx: Transaction) -> tuple[Sequence[Any], str]:
        start = max(each.start, after)
        end = tx.scalar(window_end, start=start, after=after, last=each.start + LAST)
        rows = tx.rows(query, start=start, after=after, last=end or each.start + LAST)
        return rows, rows[-1].name if len(rows) == _PAGE else end

    while True:
        rows, after = read(page)
        yield 2 * QUERY_COST + (_PAGE if after else len(rows))
        for row in rows:
            if (matching := (yield from patterns.overlapping(row.name))) and visit(row, matching):
                return
        if not after:
            return


def unmatched(read: Read, written: Sequence[str], which: sa.ColumnElement[bool]) -> Steps[list[str]]:
    """Those of the patterns that have no file."""
    patterns, matched = (yield from PatternSet.of(written)), set[str]()
    for each in patterns.ranges:
        goal = len(matched) + len(each.tests)

        def visit(row: Any, matching: list[str]) -> bool:
            matched.update(matching)
            return len(matched) == goal  # noqa: B023

        yield from _scan_range(read, each, which, visit, "")
    return [pattern for pattern in written if pattern not in matched]
