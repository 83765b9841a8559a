"""An accounting report's figures and its CSV, for the command line and the portal alike."""

import csv
from collections.abc import Mapping
from typing import Any, NamedTuple, TextIO

from dirac_wms.core.text import printable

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


def write_csv(report: Row, out: TextIO) -> None:
    """With the fields of the JSON. There is no row for the total, which would spoil a sum."""
    columns = [*report["By"], *report["Total"]]
    # Quoted, so that a spreadsheet which splits at semicolons can't find a formula inside a cell.
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(row[name]) for name in columns] for row in report["Rows"])


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA) else text
