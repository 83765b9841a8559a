"""Finds the files that match both patterns and a query, in short transactions.

Going through the names is quick for a small folder or a query that many files match, and going through the
metadata's indexes for a query that few do. Nothing tells beforehand which it is, so both take turns.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, TypeVar

import sqlalchemy as sa

from dirac_wms.core.errors import TooLarge
from dirac_wms.core.spelling import near_name
from dirac_wms.db.tables import catalogue
from dirac_wms.db.tables.data_tables import file_metadata
from dirac_wms.jdl.classads.metadata_query import Comparison, Query
from dirac_wms.services.common.steps import QUERY_COST, Read, Steps, read_chunks
from dirac_wms.services.data.file_search import FOUND, scan_files
from dirac_wms.services.data.metadata.index_ranges import (
    Range,
    has_required_values,
    narrowest,
    whole_key,
    windows,
)
from dirac_wms.services.data.metadata.query_sql import is_true
from dirac_wms.services.data.pattern_sets import PatternSet

T = TypeVar("T")
Which = sa.ColumnElement[bool]
Visit = Callable[[Any, list[str]], object]

# The comparisons that one transaction makes.
_WINDOW = 5000
_INDEX_TURNS = 4
# How many keys, whoever's they are, are looked through for one that a mistyped key resembles.
_KEYS_COMPARED = 1000
_HINTS_TRIED = 3
_NEXT_KEY = sa.select(sa.func.min(file_metadata.c.name)).where(file_metadata.c.name > sa.bindparam("after"))
_SPELLING = sa.select(file_metadata.c.spelling).where(
    file_metadata.c.file_id == sa.bindparam("file"), file_metadata.c.name == sa.bindparam("key")
)


def scan_matches(
    read: Read, patterns: PatternSet, which: Which, query: Query, visit: Visit, after: str = ""
) -> Steps[None]:
    """As `scan_files`, but it ends when `visit` returns true."""
    size, found, is_over = len(query.comparisons), dict[str, Any](), False

    def note(row: Any, matching: list[str]) -> bool:
        nonlocal after, is_over
        after, is_over = row.name, is_over or bool(visit(row, matching))
        return is_over

    def keep(row: Any, matching: list[str]) -> None:
        found[row.name] = row, matching

    def by_index() -> Steps[bool]:
        if (ranges := (yield from narrowest(read, query.condition))) is not None:
            # So a file's row in the catalogue is read only if it matches.
            matches = sa.and_(
                *has_required_values(query.condition), is_true(query.condition, file_metadata.c.file_id)
            )
            yield from _scan_index(read, patterns, ranges, matches & which, size, keep)
        return ranges is not None

    by_name = scan_files(read, patterns, which & is_true(query.condition), note, after, size)
    if (yield from _race(by_name, by_index(), lambda: is_over)):
        for name in sorted(found):
            if name > after and visit(*found[name]):
                return
            yield 1


def _race(by_name: Steps[None], by_index: Steps[bool], is_over: Callable[[], object]) -> Steps[bool]:
    """Whether the second has done the work first. It gives up by returning false."""
    lead, has_index = 0, True
    with closing(by_name), closing(by_index):
        while not is_over():
            is_index_turn = has_index and lead > 0
            try:
                cost = next(by_index if is_index_turn else by_name)
            except StopIteration as end:
                if end.value or not is_index_turn:
                    return is_index_turn
                has_index = False
            else:
                lead += -cost if is_index_turn else _INDEX_TURNS * cost
                yield cost
    return False


def _scan_index(
    read: Read, patterns: PatternSet, ranges: Sequence[Range], which: Which, size: int, visit: Visit
) -> Steps[None]:
    """In no order, and a file may come twice."""
    for window in windows(read, ranges, max(_WINDOW // size, 1), *FOUND):
        query = window.join_from(file_metadata, catalogue, catalogue.c.id == file_metadata.c.file_id)
        query = query.where(which).prefix_with("STRAIGHT_JOIN", dialect="mysql")
        rows = read(lambda tx: tx.rows(query))  # noqa: B023
        yield 2 * QUERY_COST + _WINDOW // 5
        for row in rows:
            if matching := (yield from PatternSet((), patterns.ranges).overlapping(row.name)):
                visit(row, matching)


def named_matches(read: Read, names: Sequence[str], which: Which, query: Query) -> Steps[list[Any]]:
    """As rows with `name`, `id` and `job_id`."""
    matches = sa.select(*FOUND).where(which, is_true(query.condition))
    size = min(max(_WINDOW // len(query.comparisons), 1), 500)
    return read_chunks(read, lambda tx, some: tx.rows(matches.where(catalogue.c.name.in_(some))), names, size)


def any_match(read: Read, files: PatternSet, which: Which, query: Query) -> Steps[bool]:
    found = yield from named_matches(read, files.names, which, query)

    def note(row: Any, _: object) -> bool:
        found.append(row)
        return True

    if not found:
        yield from scan_matches(read, files, which, query, note)
    return bool(found)


def unknown_key(read: Read, files: PatternSet, which: Which, keys: Sequence[str]) -> Steps[str]:
    """Names the first of the keys that none of these files has, and one of theirs that is like it."""
    for key in keys:
        if not (yield from _spelling(read, files, which, key)):
            near = yield from _near_key(read, files, which, key)
            return f"the metadata key {key}{near and f' (did you mean {near}?)'}"
    return ""


def _spelling(read: Read, files: PatternSet, which: Which, key: str) -> Steps[str]:
    """How one of these files spells the key. Empty if none has it."""
    has_key = Query("", Comparison(key, "=!=", ()))
    found = yield from named_matches(read, files.names, which, has_key)

    def note(row: Any, _: object) -> bool:
        found.append(row)
        return True

    def by_index() -> Steps[bool]:
        yield from _scan_index(read, files, whole_key(key), which, 1, note)
        return True

    by_name = scan_files(read, files, which & is_true(has_key.condition), note)
    yield from _race(by_name, by_index(), lambda: found)
    return (read(lambda tx: tx.scalar(_SPELLING, file=found[0].id, key=key.lower())) or key) if found else ""


def _near_key(read: Read, files: PatternSet, which: Which, key: str) -> Steps[str]:
    known = [""]
    while len(known) <= _KEYS_COMPARED and (name := read(lambda tx: tx.scalar(_NEXT_KEY, after=known[-1]))):
        known.append(name)
        yield QUERY_COST
    others = set(known) - {"", key.lower()}
    for _ in range(_HINTS_TRIED):
        if not (near := near_name(key.lower(), others, least_ratio=0.65)):
            break
        # It may be a key of files that the caller can't read.
        if spelling := (yield from _spelling(read, files, which, near)):
            return spelling
        others.remove(near)
    return ""


def bounded(steps: Steps[T], most_cost: int) -> Steps[T]:
    """For a caller who is waiting for the answer."""
    while True:
        try:
            cost = next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
        if (most_cost := most_cost - cost) < 0:
            raise TooLarge("this query takes too many comparisons: narrow the pattern, or simplify the query")
        yield cost
