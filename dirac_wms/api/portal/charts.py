"""Lays out plots over time for `charts.html`. Places are in percent, so text keeps its size at any width."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

_DAY = 86400
_TICK_SECONDS = (
    900,
    1800,
    3600,
    2 * 3600,
    3 * 3600,
    6 * 3600,
    12 * 3600,
    _DAY,
    2 * _DAY,
    7 * _DAY,
    14 * _DAY,
)
_MOST_TICKS = 5
# A label nearer than this to an end would be cut off on a phone.
_MARGIN = 5
_SUFFIXES = ((1e9, "G"), (1e6, "M"), (1e3, "k"))


class Point(NamedTuple):
    """A value that holds from `start` to `end`."""

    start: float
    end: float
    value: float
    title: str = ""


class Column(NamedTuple):
    x: float
    y: float
    width: float
    title: str


class Plot(NamedTuple):
    levels: list[tuple[int, str]]  # from the top
    ticks: list[tuple[float, str]]
    columns: list[Column]
    line: str  # paths, for points that are joined
    area: str


def seconds_of(iso: str) -> float:
    return datetime.fromisoformat(iso).replace(tzinfo=UTC).timestamp()


def columns(points: Sequence[Point], since: float, until: float, highest: float) -> Plot:
    """Plots that are given the same `highest` have the same scale."""
    top, span = _round_up(highest), until - since
    shown, step = [], points[0].end - points[0].start if points else 0
    for start, end, value, title in points:
        x, width = 100 * (start - since) / span, 100 * (end - start) / span
        # The least is a line that can still be seen.
        y = min(100 - 100 * value / top, 99) if value else 100
        shown.append(Column(round(x + 0.1 * width, 3), round(y, 2), max(round(0.8 * width, 3), 0.1), title))
    return Plot(_levels(top), _ticks(since, until, step), shown, "", "")


def curve(points: Sequence[Point], since: float, until: float) -> Plot:
    """Of counts. It is broken where a point ends before the next starts."""
    top, scale = _round_up(max([2, *(point.value for point in points)])), 100 / (until - since)
    runs: list[list[tuple[float, float]]] = []
    reached = -math.inf
    for start, end, value, _ in points:
        if start > reached:
            runs.append([])
        runs[-1].append(((start - since) * scale, 100 - 100 * value / top))
        reached = end
    line = area = ""
    for run in runs:
        # So that a lone point shows too.
        run.insert(0, (max(0, run[0][0] - 0.5), run[0][1]))
        path = "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in run)
        line += path
        area += f"{path}V100H{run[0][0]:.1f}Z"
    return Plot(_levels(top), _ticks(since, until), [], line, area)


def _round_up(value: float) -> float:
    """To a round number whose half is round too."""
    if value <= 0:
        return 2
    power: float = 10.0 ** math.floor(math.log10(value))
    factors = (1, 2, 3, 4, 5, 6, 8, 10, 20) if power >= 10 else (1, 2, 4, 6, 8, 10, 20)
    return next(power * factor for factor in factors if power * factor >= value)


def _levels(top: float) -> list[tuple[int, str]]:
    size, suffix = next((pair for pair in _SUFFIXES if top / 2 >= pair[0]), (1, ""))
    return [(0, f"{top / size:g}{suffix}"), (50, f"{top / size / 2:g}{suffix}"), (100, "0")]


def _ticks(since: float, until: float, column: float = 0) -> list[tuple[float, str]]:
    """Where each `column` is a day or a month, a label stands under its middle."""
    span, shift = until - since, column / 2 if column >= _DAY else 0
    if step := next((step for step in _TICK_SECONDS if step >= max(column, span / _MOST_TICKS)), 0):
        moments = [datetime.fromtimestamp(n, UTC) for n in range(int(since // step * step), int(until), step)]
        labels = [f"{at:%H:%M}" if at.hour or at.minute else f"{at.day} {at:%b}" for at in moments]
    else:
        first, last = (datetime.fromtimestamp(end, UTC) for end in (since, until))
        months = range(12 * first.year + first.month - 1, 12 * last.year + last.month)
        step = math.ceil(len(months) / (_MOST_TICKS - 1))
        moments = [datetime(month // 12, month % 12 + 1, 1, tzinfo=UTC) for month in months[::step]]
        labels = [f"{at:%b %Y}" for at in moments]
    places = (round(100 * (at.timestamp() + shift - since) / span, 2) for at in moments)
    return [(x, label) for x, label in zip(places, labels, strict=True) if _MARGIN <= x <= 100 - _MARGIN]
