"""A report as data, for any display."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

from dirac_wms.core.errors import BadInput
from dirac_wms.core.settings import unknown_name
from dirac_wms.services.accounting.facts import FIGURES
from dirac_wms.services.accounting.periods import STEPS, Period, time_label
from dirac_wms.services.accounting.tally import Tally, combine, new_figures
from dirac_wms.services.jobdb.records import iso_time

# Each grouping that isn't by time, and its column among the facts.
_LABELS = {
    "owner": "owner",
    "group": "owner_group",
    "site": "site",
    "type": "job_type",
    "parent": "parent_id",
    "outcome": "outcome",
    "cause": "cause",
}
_ALIASES = {"user": "owner", "jobtype": "type", "job_type": "type", "job-type": "type", "campaign": "parent"}


class Usage(TypedDict):
    Owner: NotRequired[str]
    Group: NotRequired[str]
    Site: NotRequired[str]
    Type: NotRequired[str]
    Parent: NotRequired[int | None]
    Outcome: NotRequired[str]
    Cause: NotRequired[str]
    Hour: NotRequired[str]
    Day: NotRequired[str]
    Month: NotRequired[str]
    Jobs: int
    Attempts: int
    Failures: int
    Losses: int
    Running: int
    CPUSeconds: float
    CoreSeconds: float
    Efficiency: float | None
    PeakMemoryMB: float
    WaitSeconds: float
    MeanWaitSeconds: float | None
    WastedCoreSeconds: float
    IdleCoreSeconds: float | None


class Report(TypedDict):
    Since: str
    Until: str
    By: list[str]  # the names of the rows' labels
    Rows: list[Usage]
    Total: Usage
    Summed: NotRequired[str]  # when the sums were made that a quick report comes from


class Grouping:
    def __init__(self, words: Sequence[str]) -> None:
        self.names = [_ALIASES.get(name, name) for name in (word.strip().lower() for word in words)]
        for index, name in enumerate(self.names):
            if name not in _LABELS and name not in STEPS:
                known = [*_LABELS, *STEPS]
                raise BadInput(f"{unknown_name('grouping', name, known)} (there are {', '.join(known)})")
            if name in self.names[:index]:
                raise BadInput(f"the grouping {name!r} is given twice")
        units = [name for name in self.names if name in STEPS]
        if len(units) > 1:
            raise BadInput(f"a report can be grouped by {units[0]} or by {units[1]}, but not by both")
        self._unit = units[0] if units else ""
        self.step = STEPS.get(self._unit, 0)
        self.labels = [_LABELS[name] for name in self.names if name in _LABELS]
        # A pilot belongs to a site, but to no owner or job.
        self.suits_pilots = self.labels in ([], ["site"])

    def gather(self, tally: Tally) -> dict[tuple[Any, ...], list[float]]:
        """By the labels in the order that was asked for, with the time among them."""
        if not self._unit:
            return {labels: figures for (_, labels), figures in tally.cells.items()}
        place = self.names.index(self._unit)
        times = {began: time_label(self._unit, began) for began in {began for began, _ in tally.cells}}
        rows: dict[tuple[Any, ...], list[float]] = defaultdict(new_figures)
        for (began, labels), figures in tally.cells.items():
            combine(rows[*labels[:place], times[began], *labels[place:]], figures)
        return rows


def make_report(period: Period, grouping: Grouping, used: Tally, held: Tally | None) -> Report:
    """`held` is the pilots' time, by the same grouping if that suits them."""
    rows = grouping.gather(used)
    pilots = grouping.gather(held) if held and grouping.suits_pilots else None
    titles = [name.capitalize() for name in grouping.names]
    shown = []
    for key in sorted({*rows, *(pilots or ())}):
        labels = dict(zip(titles, key, strict=True))
        if labels.get("Parent") == 0:
            labels["Parent"] = None
        own_pilots = None if pilots is None else pilots.get(key) or new_figures()
        shown.append(_usage(labels, rows.get(key) or new_figures(), own_pilots))
    return {
        "Since": iso_time(period.since),
        "Until": iso_time(period.until),
        "By": titles,
        "Rows": shown,
        "Total": _usage({}, _total(used), _total(held) if held else None),
    }


def _total(tally: Tally) -> list[float]:
    total = new_figures()
    for figures in tally.cells.values():
        combine(total, figures)
    return total


def _usage(labels: Any, figures: list[float], pilots: list[float] | None) -> Usage:
    of = dict(zip(FIGURES, figures, strict=True))
    idle = pilots[FIGURES.index("core_seconds")] - of["busy_seconds"] if pilots else None
    numbers: Usage = {
        "Jobs": round(of["jobs"]),
        "Attempts": round(of["attempts"]),
        "Failures": round(of["failures"]),
        "Losses": round(of["losses"]),
        "Running": round(of["running"]),
        "CPUSeconds": round(of["cpu_seconds"], 4),
        "CoreSeconds": round(of["core_seconds"], 4),
        "Efficiency": round(of["cpu_seconds"] / of["measured_seconds"], 4)
        if of["measured_seconds"]
        else None,
        "PeakMemoryMB": of["memory_mb"],
        "WaitSeconds": round(of["wait_seconds"], 4),
        "MeanWaitSeconds": round(of["wait_seconds"] / of["starts"], 4) if of["starts"] else None,
        "WastedCoreSeconds": round(of["wasted_seconds"], 4),
        "IdleCoreSeconds": None if idle is None else max(0.0, round(idle, 4)),
    }
    row: Usage = labels | numbers
    return row
