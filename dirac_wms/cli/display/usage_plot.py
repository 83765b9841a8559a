"""Draws an accounting report. This module alone imports matplotlib."""

import math
import warnings
from collections import defaultdict
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import dates, ticker
from matplotlib.figure import Figure as Canvas

from dirac_wms.cli.display.usage import label
from dirac_wms.core.usage import FIGURES, Figure, Row, amount

_UNITS = ("Hour", "Day", "Month")
# Okabe and Ito's, which the colour-blind can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#56b4e9", "#cc79a7", "#f0e442", "#333333")
_GREY = "#bbbbbb"
_MOST_BARS = 25
_LABEL_CHARACTERS = 48
_MOST_GAPS = 100


def draw(report: Row, figure: Figure, path: Path) -> None:
    """Over time if the report is grouped by it, and otherwise a bar for each row."""
    unit = next((name for name in report["By"] if name in _UNITS), "")
    names = [name for name in report["By"] if name != unit]
    # Users' names are text, never mathematics.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 11}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        height = 5.2 if unit else 2 + 0.3 * min(len(report["Rows"]), _MOST_BARS)
        canvas = Canvas((10, height), dpi=110, layout="constrained")
        axes = canvas.subplots()
        rows = [row for row in report["Rows"] if figure.of(row) is not None]
        if not rows:
            axes.text(0.5, 0.5, "Nothing ran in this period", ha="center", transform=axes.transAxes)
            axes.set_axis_off()
        elif unit:
            _over_time(axes, rows, figure, unit, names)
        else:
            _bars(axes, rows, figure, names)
        since, until = (report[end][:16].replace("T", " ") for end in ("Since", "Until"))
        by = f" by {' and '.join(report['By']).lower()}" if report["By"] else ""
        canvas.suptitle(f"{figure.title}{by}", fontweight="bold")
        axes.set_title(f"{since} to {until} UTC", fontsize=10, color="#555555")
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
        canvas.savefig(path, format=path.suffix[1:].lower())


def _name(row: Row, names: list[str]) -> str:
    return " / ".join(label(row, name) for name in names) or "All"


def _short(text: str) -> str:
    return text if len(text) <= _LABEL_CHARACTERS else f"{text[: _LABEL_CHARACTERS - 1]}\u2026"


def _scale(axis: Any) -> None:
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))
    axis.grid(color="#e5e5e5")


def _bars(axes: Any, rows: list[Row], figure: Figure, names: list[str]) -> None:
    shown = sorted(rows, key=lambda row: -(figure.of(row) or 0))[:_MOST_BARS]
    values = [figure.of(row) or 0 for row in shown]
    places = range(len(shown))
    bars = axes.barh(places, values, color=_COLOURS[0], label="Useful or running")
    if figure is FIGURES["core"]:
        wasted, idle = ([FIGURES[name].of(row) or 0 for row in shown] for name in ("wasted", "idle"))
        if any(wasted):
            useful = [whole - part for whole, part in zip(values, wasted, strict=True)]
            axes.barh(places, wasted, left=useful, color=_COLOURS[3], label="Wasted")
        if any(idle):
            bars = axes.barh(places, idle, left=values, color=_GREY, label="Idle pilots")
        if any(wasted + idle):
            axes.figure.legend(loc="outside lower center", ncols=3, frameon=False)
        texts = [
            amount(n) + (f" + {amount(more)}" if more else "") for n, more in zip(values, idle, strict=True)
        ]
    else:
        texts = [amount(value) for value in values]
    axes.bar_label(bars, texts, padding=3, fontsize=9)
    axes.set_yticks(places, [_short(_name(row, names)) for row in shown])
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.set_xlim(0, 1.15 * max(bar.get_x() + bar.get_width() for bar in bars) or 1)
    axes.set_xlabel(
        figure.title + (f" (the largest {len(shown)} of {len(rows):,})" if rows[len(shown) :] else "")
    )
    _scale(axes.xaxis)


def _start(text: str) -> datetime:
    return datetime.fromisoformat(f"{text}-01" if len(text) == len("2026-12") else text.removesuffix("Z"))


def _end(start: datetime, unit: str) -> datetime:
    if unit == "Month":
        return (start + timedelta(days=32)).replace(day=1)
    return start + timedelta(hours=1 if unit == "Hour" else 24)


def _over_time(axes: Any, rows: list[Row], figure: Figure, unit: str, names: list[str]) -> None:
    series: dict[str, dict[datetime, float]] = defaultdict(dict)
    for row in rows:
        series[_name(row, names)][_start(row[unit])] = figure.of(row) or 0
    # Each stretch with no rows is one step, however long it is.
    edges = sorted({edge for one in series.values() for start in one for edge in (start, _end(start, unit))})
    starts, nothing = edges[:-1], 0 if figure.adds_up else math.nan
    ranked = sorted(series, key=lambda name: -sum(series[name].values()))
    layers = [
        (_short(name), colour, [series[name].get(start, nothing) for start in starts])
        for name, colour in zip(ranked, _COLOURS, strict=False)
    ]
    if (rest := ranked[len(_COLOURS) :]) and figure.adds_up:
        others = [sum(series[name].get(start, 0) for name in rest) for start in starts]
        layers.append((f"{len(rest):,} more", _GREY, others))
    below, drawn = [0.0] * len(starts), []
    for _, colour, values in layers:
        if figure.adds_up:
            above = [low + value for low, value in zip(below, values, strict=True)]
            drawn.append(axes.stairs(above, edges, baseline=below, fill=True, color=colour))
            below = above
        else:
            drawn.append(axes.stairs(values, edges, baseline=None, color=colour, linewidth=2))
    if figure.adds_up and len(edges) < _MOST_GAPS:
        axes.vlines(edges, 0, max(below), color="white", linewidth=1.5)
    if names:
        # matplotlib hides a label that starts with an underscore.
        texts = [f" {name}" for name, _, _ in layers]
        title = " / ".join(names) + (
            f" ({len(layers)} of {len(ranked):,})" if rest and not figure.adds_up else ""
        )
        axes.figure.legend(drawn, texts, title=title, loc="outside right center", frameon=False, reverse=True)
    locator: Any = dates.AutoDateLocator(minticks=3)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    formatter = dates.ConciseDateFormatter(locator, show_offset=False)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_formatter(formatter)
    axes.set_xlim(edges[0], edges[-1])
    highest = max(below) if figure.adds_up else max(max(one.values()) for one in series.values())
    axes.set_ylim(0, 1.05 * highest or 1)
    axes.set_ylabel(f"{figure.title} in each {unit.lower()}")
    _scale(axes.yaxis)
