"""Shows an accounting report as a table or as CSV."""

import csv
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from dirac_wms.cli.display import show_table
from dirac_wms.cli.text import printable

Row = Mapping[str, Any]


class Figure(NamedTuple):
    field: str
    heading: str
    title: str  # of a plot's axis
    unit: float = 1
    adds_up: bool = True

    def of(self, row: Row) -> float | None:
        value: float | None = row[self.field]
        return value if value is None or self.unit == 1 else value / self.unit


FIGURES = {
    "jobs": Figure("Jobs", "Jobs", "Jobs"),
    "attempts": Figure("Attempts", "Attempts", "Attempts"),
    "failures": Figure("Failures", "Failed", "Failed attempts"),
    "losses": Figure("Losses", "Lost", "Lost attempts"),
    "core": Figure("CoreSeconds", "CoreHours", "Core-hours", 3600),
    "cpu": Figure("CPUSeconds", "CPUHours", "CPU hours", 3600),
    "efficiency": Figure("Efficiency", "Eff%", "CPU efficiency (%)", 0.01, adds_up=False),
    "memory": Figure("PeakMemoryMB", "PeakMB", "Peak memory (MB)", adds_up=False),
    "wait": Figure("MeanWaitSeconds", "WaitMin", "Mean wait (minutes)", 60, adds_up=False),
    "wasted": Figure("WastedCoreSeconds", "WastedHours", "Wasted core-hours", 3600),
    "idle": Figure("IdleCoreSeconds", "IdleHours", "Idle core-hours of pilots", 3600),
}
# What a spreadsheet takes for the start of a formula, in full width too.
_FORMULA = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def amount(value: float | None) -> str:
    """Small values keep two digits, so that a short trial doesn't look like nothing."""
    if value is None:
        return "-"
    if isinstance(value, int) or not value or value >= 100:
        return f"{value:.0f}"
    return f"{value:.1f}" if value >= 1 else f"{max(value, 0.0001):.2g}"


def label(row: Row, name: str) -> str:
    return printable(row[name] or "-")


def show_report(report: Row) -> None:
    by, total = report["By"], report["Total"]
    figures = [f for name, f in FIGURES.items() if name != "idle" or f.of(total) is not None]
    lines = [([label(row, name) for name in by], row) for row in report["Rows"] if by]
    lines.append((["Total", *[""] * len(by)][: len(by)], total))
    show_table(
        [*by, *(figure.heading for figure in figures)],
        ([*labels, *(amount(figure.of(row)) for figure in figures)] for labels, row in lines),
    )


def write_csv(report: Row) -> None:
    """With the fields of the JSON. There is no row for the total, which would spoil a sum."""
    columns = [*report["By"], *report["Total"]]
    # Quoted, so that a spreadsheet which splits at semicolons can't find a formula inside a cell.
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(row[name]) for name in columns] for row in report["Rows"])


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA) else text
