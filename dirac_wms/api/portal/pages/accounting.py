"""Who used what: a table, plots over time, and the same rows as CSV."""

import asyncio
import io
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from dirac_wms.api.http.errors import explain
from dirac_wms.api.http.request import Response
from dirac_wms.api.portal.charts import Plot, Point, columns, seconds_of
from dirac_wms.api.portal.registry import Pages
from dirac_wms.api.portal.request import Visit
from dirac_wms.core.errors import BadInput, NotFound, NotPermitted
from dirac_wms.core.settings import unknown_name
from dirac_wms.core.usage import FIGURES, Figure, Row, amount, write_csv

pages = Pages()

_GROUPINGS = ("site", "owner", "group", "type", "parent", "outcome", "cause")
_STEPS = ("hour", "day", "month")
_PERIODS = {"24h": "Day", "7d": "Week", "30d": "Month", "1y": "Year"}
_DEFAULT_SINCE = "7d"
_DAY = 86400
_MOST_ROWS, _MOST_PANELS, _MOST_COLUMNS = 50, 6, 750
_REFUSALS = (BadInput, NotPermitted, NotFound)


class Panel(NamedTuple):
    name: str
    plot: Plot
    peak: str


class Request:
    """What the address asks for. The page and its download read it alike."""

    def __init__(self, visit: Visit) -> None:
        query = visit.query
        self._visit = visit
        self.by = _one_of("grouping", query.get("by", "site"), _GROUPINGS)
        self.figure = FIGURES[_one_of("measure", query.get("measure", "core"), tuple(FIGURES))]
        self._step = query.get("step") and _one_of("step", query.get("step"), _STEPS)
        self._arguments = {name: query.get(name) for name in ("until", "owner", "group", "site")} | {
            "since": query.get("since", _DEFAULT_SINCE),
            "jobType": query.get("type"),
            "parent": query.number("parent"),
            "quick": not query.get("exact"),
        }

    async def report(self, *by: str) -> Any:
        return await self._visit.call("getAccounting", by=by, **self._arguments)

    def step(self, report: Row) -> str:
        days = (seconds_of(report["Until"]) - seconds_of(report["Since"])) / _DAY
        return self._step or ("hour" if days < 3 else "day" if days < 100 else "month")


@pages.get("/accounting", needs="getAccounting", nav=(60, "Accounting"))
async def accounting(visit: Visit) -> Response:
    try:
        shown, problem, status = await _shown(Request(visit)), "", 200
    except _REFUSALS as error:
        shown, problem, status = None, str(error), explain(error)[0]
    sees_sites = visit.may("listPilots")
    return await visit.page(
        "accounting.html",
        status,
        shown=shown,
        problem=problem,
        since=visit.query.get("since", _DEFAULT_SINCE),
        periods=_PERIODS,
        measures=[(name, figure.title) for name, figure in FIGURES.items() if name != "idle" or sees_sites],
        groupings=[(name, name.capitalize()) for name in _GROUPINGS],
        steps=[("", "Automatic"), *((name, f"{name.capitalize()}s") for name in _STEPS)],
        figures=FIGURES,
        amount=_amount,
    )


@pages.get("/accounting.csv", needs="getAccounting")
async def accounting_csv(visit: Visit) -> Response:
    try:
        request = Request(visit)
        report = await request.report(request.step(await request.report()), request.by)
    except _REFUSALS:
        return visit.redirect(visit.url("/accounting"))  # which says what is wrong
    await asyncio.to_thread(write_csv, report, out := io.StringIO())
    return visit.download(
        f"accounting-{report['Since'][:10]}-{report['Until'][:10]}.csv", out.getvalue().encode()
    )


async def _shown(request: Request) -> dict[str, Any]:
    figure, report = request.figure, await request.report(request.by)
    if figure is FIGURES["idle"] and any(
        figure.of(row) is None for row in (report["Total"], *report["Rows"])
    ):
        raise BadInput("idle time belongs to no user or job: it takes a report of whole sites, by site")
    step, (label,) = request.step(report), report["By"]
    rows = sorted(report["Rows"], key=lambda row: -(figure.of(row) or 0))
    names = [row[label] for row in rows[:_MOST_PANELS]]
    over_time = await request.report(step, request.by) if rows else report
    whole, panels = await asyncio.to_thread(_panels, over_time, figure, names) if rows else (None, [])
    return {
        "report": report,
        "label": label,
        "figure": figure,
        "step": step,
        "rows": rows[:_MOST_ROWS],
        "highest": max((figure.of(row) or 0 for row in rows), default=0),
        "whole": whole,
        "panels": panels,
    }


def _panels(report: Row, figure: Figure, names: list[Any]) -> tuple[Panel | None, list[Panel]]:
    """The sum, if there is such a thing, and a plot for each of these names, all on one scale."""
    unit, label = report["By"]
    series: dict[Any, dict[str, float]] = {name: {} for name in names}
    sums: dict[str, float] = defaultdict(float)
    for row in report["Rows"]:
        if (value := figure.of(row)) is not None:
            sums[row[unit]] += value
            series.get(row[label], {})[row[unit]] = value
    if len(sums) > _MOST_COLUMNS:
        raise BadInput(
            f"{len(sums):,} {unit.lower()}s are too many to plot: take longer steps or a shorter period"
        )
    spans = {step: _span(step, unit) for step in sums}
    since = min([seconds_of(report["Since"]), *(start for start, _ in spans.values())])
    until = max([seconds_of(report["Until"]), *(end for _, end in spans.values())])

    def panel(name: Any, values: dict[str, float], highest: float) -> Panel:
        points = [
            Point(*spans[step], value, f"{step.replace('T', ' ').rstrip('Z')}: {_amount(value)}")
            for step, value in values.items()
        ]
        peak = max(points, key=lambda point: point.value).title if points else "none"
        return Panel(name, columns(points, since, until, highest), peak)

    highest = max((value for values in series.values() for value in values.values()), default=0)
    whole = panel("", sums, max(sums.values(), default=0)) if figure.adds_up else None
    is_told = whole and len(names) == 1
    return whole, [] if is_told else [panel(name, values, highest) for name, values in series.items()]


def _span(step: str, unit: str) -> tuple[float, float]:
    start = datetime.fromisoformat(f"{step}-01" if unit == "Month" else step).replace(tzinfo=UTC)
    if unit == "Month":
        return start.timestamp(), (start + timedelta(days=32)).replace(day=1).timestamp()
    return start.timestamp(), start.timestamp() + (3600 if unit == "Hour" else _DAY)


def _amount(value: float | None) -> str:
    return f"{value:,.0f}" if value is not None and (value >= 100 or value % 1 == 0) else amount(value)


def _one_of(what: str, word: str, known: tuple[str, ...]) -> str:
    if word.lower() not in known:
        raise BadInput(f"{unknown_name(what, word[:50], known)} (there are {', '.join(known)})")
    return word.lower()
