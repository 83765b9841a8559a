"""The first page: jobs by state, now and over time, the sites, and failures by cause."""

from typing import Any, NamedTuple

from dirac_wms.api.http.errors import explain
from dirac_wms.api.http.request import Response
from dirac_wms.api.portal.charts import Plot, Point, curve, seconds_of
from dirac_wms.api.portal.registry import Pages
from dirac_wms.api.portal.request import Visit
from dirac_wms.core.errors import BadInput, NotPermitted
from dirac_wms.core.states import State
from dirac_wms.services.monitoring.owner_counts import SPANS

pages = Pages()

# These always have a tile, and a plot.
_MAIN_STATES = (State.WAITING, State.RUNNING, State.OUTPUTREADY, State.FAILED)


class Trend(NamedTuple):
    state: str
    plot: Plot
    first: int
    lowest: int
    highest: int
    last: int


@pages.get("/", needs="getOverview", nav=(10, "Overview"))
async def overview(visit: Visit) -> Response:
    period, owner, problem, status = visit.query.get("period", "day"), visit.query.get("owner"), "", 200
    try:
        if period not in SPANS:
            raise BadInput(f"the period must be one of {', '.join(SPANS)}, not {period[:50]!r}")
        found = await visit.call("getOverview", period=period, owner=owner)
        if not visit.query.get("period") and _is_new(found):
            period, found = "hour", await visit.call("getOverview", period="hour", owner=owner)
    except (BadInput, NotPermitted) as error:
        problem, status = str(error), explain(error)[0]
        period, owner = "day", ""
        found = await visit.call("getOverview")
    steps = next(span.steps for name, span in SPANS.items() if name == period)
    return await visit.page(
        "overview.html",
        status,
        found=found,
        problem=problem,
        period=period,
        periods=list(SPANS),
        owner=owner,
        main_states=[state.value for state in _MAIN_STATES],
        states=[state.value for state in State if state not in _MAIN_STATES and state in found["States"]],
        trends=_trends(found, steps),
    )


def _is_new(found: Any) -> bool:
    """Jobs that all came within the hour would be a sliver at the end of a day."""
    first = next((sample["Time"] for sample in found["Samples"] if sample["States"]), found["Counted"])
    return seconds_of(found["Counted"]) - seconds_of(first) < 3600


def _trends(found: Any, steps: int) -> list[Trend]:
    """They end with the latest count."""
    step, counted = found["StepSeconds"], seconds_of(found["Counted"])
    samples = [(seconds_of(sample["Time"]), sample["States"]) for sample in found["Samples"]]
    samples.append((until := max([counted, *(at for at, _ in samples)]), found["States"]))
    trends = []
    for state in _MAIN_STATES:
        # A duty that is late by a step leaves no gap.
        points = [Point(at, at + 2 * step, states.get(state, 0)) for at, states in samples]
        values = [int(point.value) for point in points]
        plot = curve(points, until - step * steps, until)
        trends.append(Trend(state.value, plot, values[0], min(values), max(values), values[-1]))
    return trends
