"""Chooses the smallest part of the metadata's indexes that holds every match of a query, and walks it."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core.metadata import Value
from dirac_wms.db.tables.data_tables import file_metadata
from dirac_wms.jdl.classads.metadata_query import Comparison, Condition, Junction
from dirac_wms.services.common.steps import QUERY_COST, Read, Steps
from dirac_wms.services.data.metadata.rows import folded

# Ranges are counted up to each of these in turn, so that a small one isn't kept waiting by a large one.
_COUNTED = (2000, 20_000, 250_000)
_LEAST = {"number": -sys.float_info.max, "folded": ""}
_INDEXES = {"number": "metadata_by_number", "folded": "metadata_by_text"}
_OTHER = file_metadata.alias("other")


@dataclass(frozen=True, slots=True)
class Range:
    """The values of one key in one column, from `low` to just before `high`."""

    key: str
    column: str
    low: Any
    high: Any = None  # no bound
    only: tuple[Any, ...] | None = None

    def select(self, *columns: Any) -> sa.Select[Any]:
        query = sa.select(*columns).where(file_metadata.c.name == self.key, self._has_value())
        return query.with_hint(file_metadata, f"FORCE INDEX ({_INDEXES[self.column]})", "mysql")

    def _has_value(self) -> sa.ColumnElement[bool]:
        value: sa.ColumnElement[Any] = file_metadata.c[self.column]
        high = None if self.high == math.inf else self.high
        if self.only is not None:
            inside = [each for each in self.only if self.low <= each and (high is None or each < high)]
            return value.in_(inside) if inside else sa.false()
        if self.low == math.inf:
            return sa.false()
        return sa.and_(value >= self.low, *([] if high is None else [value < high]))

    def within(self, other: "Range") -> "Range":
        highs = [each.high for each in (self, other) if each.high is not None]
        only = other.only if self.only is None else self.only
        return replace(self, low=max(self.low, other.low), high=min(highs, default=None), only=only)


class _Choice(NamedTuple):
    entries: int
    ranges: list[Range]


def whole_key(key: str) -> list[Range]:
    return [Range(key.lower(), column, least) for column, least in _LEAST.items()]


def narrowest(read: Read, condition: Condition) -> Steps[list[Range] | None]:
    """None if the indexes don't help, as when a file that lacks a key can match."""
    for most in _COUNTED:
        if choice := (yield from _choose(read, condition, most)):
            return choice.ranges
    return None


def has_required_values(condition: Condition) -> list[sa.ColumnElement[bool]]:
    """Tests that the file of an index entry must pass, one for each value that the condition insists on.

    A value's entries lie together in its index, while the files' own rows are spread over the whole table.
    """
    parts = condition.parts if isinstance(condition, Junction) and condition.operator == "&&" else ()
    tests: list[sa.ColumnElement[bool]] = []
    for part in parts:
        if isinstance(part, Comparison) and part.operator == "==":
            column, value = _place(part.constants[0])
            entry = sa.select(_OTHER.c.file_id).where(
                _OTHER.c.name == part.key.lower(),
                _OTHER.c[column] == value,
                _OTHER.c.file_id == file_metadata.c.file_id,
            )
            entry = entry.with_hint(_OTHER, f"FORCE INDEX ({_INDEXES[column]})", "mysql")
            tests.append(entry.correlate(file_metadata).scalar_subquery().is_not(None))
    return tests


def _choose(read: Read, condition: Condition, most: int) -> Steps[_Choice | None]:
    if isinstance(condition, Comparison):
        return (yield from _counted(read, _ranges(condition), most))
    if condition.operator == "||":
        total = _Choice(0, [])
        for part in condition.parts:
            if not (choice := (yield from _choose(read, part, most - total.entries))):
                return None
            total = _Choice(total.entries + choice.entries, total.ranges + choice.ranges)
        return total
    # `Run >= 1000 && Run < 1010` is one small range, and not two large ones.
    joined, others, best = dict[tuple[str, str], Range](), [], None
    for part in condition.parts:
        if isinstance(part, Comparison) and len(ranges := _ranges(part) or []) == 1:
            new = ranges[0]
            joined[new.key, new.column] = joined.get((new.key, new.column), new).within(new)
        else:
            others.append(part)
    for each in joined.values():
        best = (yield from _counted(read, [each], best.entries if best else most)) or best
    for part in others:
        best = (yield from _choose(read, part, best.entries if best else most)) or best
    return best


def _counted(read: Read, ranges: list[Range] | None, most: int) -> Steps[_Choice | None]:
    """None if they have more than so many entries."""
    if ranges is None:
        return None
    entries = 0
    for each in ranges:
        first = each.select(file_metadata.c.file_id).limit(most - entries + 1).subquery()
        count = read(lambda tx: tx.scalar(sa.select(sa.func.count()).select_from(first)))  # noqa: B023
        yield QUERY_COST + count // 20
        if (entries := entries + count) > most:
            return None
    return _Choice(entries, ranges)


def _ranges(comparison: Comparison) -> list[Range] | None:
    """They may hold more than its matches."""
    key, sign, constants = comparison.key.lower(), comparison.operator, comparison.constants
    if sign == ("=!=" if constants else "=?="):
        return None
    if sign in ("=!=", "!member"):
        return whole_key(key)
    if sign in ("==", "=?=", "member"):
        places = [_place(each) for each in constants]
        values = {column: tuple(value for at, value in places if at == column) for column in _LEAST}
        return [Range(key, column, _LEAST[column], only=only) for column, only in values.items() if only]
    column, value = _place(constants[0])
    # Integers this large share a real with their neighbours.
    is_rounded = isinstance(constants[0], int) and abs(value) >= 2**53
    below = Range(key, column, _LEAST[column], _next(value) if sign == "<=" or is_rounded else value)
    above = Range(key, column, value if sign == ">=" or is_rounded else _next(value))
    return {"<": [below], ">": [above], "!": [below, above]}[sign[0]]


def _place(constant: Value) -> tuple[str, Any]:
    return ("folded", folded(constant)) if isinstance(constant, str) else ("number", float(constant))


def _next(value: Any) -> Any:
    """No value that a file can have lies between the two."""
    return f"{value}\x01" if isinstance(value, str) else math.nextafter(value, math.inf)


def windows(read: Read, ranges: Sequence[Range], size: int, *columns: Any) -> Iterator[sa.Select[Any]]:
    """Queries for these columns that together cover the ranges, each with at most `size` of their entries."""
    file_id = file_metadata.c.file_id

    def last(query: sa.Select[Any]) -> Any:
        ordered = query.order_by(*query.selected_columns).offset(size - 1).limit(1)
        return read(lambda tx: tx.scalar(ordered))

    for rest in ranges:
        while (value := last(rest.select(file_metadata.c[rest.column]))) is not None:
            yield replace(rest, high=value).select(*columns)
            # Any number of files may have this one value.
            same, after = replace(rest, only=(value,)), 0
            while end := last(same.select(file_id).where(file_id > after)):
                yield same.select(*columns).where(file_id > after, file_id <= end)
                after = end
            yield same.select(*columns).where(file_id > after)
            rest = replace(rest, low=_next(value))
        yield rest.select(*columns)
