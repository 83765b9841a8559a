"""The job monitor: the jobs that pass some filters, a page at a time."""

from collections import Counter
from typing import Any

from dirac_wms.api.http.errors import explain
from dirac_wms.api.http.request import Response
from dirac_wms.api.portal import job_filters
from dirac_wms.api.portal.actions import BULK, allowed
from dirac_wms.api.portal.registry import Pages
from dirac_wms.api.portal.request import Visit
from dirac_wms.core.errors import BadInput, NotFound, NotPermitted
from dirac_wms.core.states import FINAL, State

pages = Pages()

ROWS = 50
_STATES = {
    "": "Any",
    ",".join(state for state in State if state not in FINAL): "Not ended",
    "Failed,Killed": "Failed or Killed",
    **{state.value: state.value for state in State},
}


@pages.get("/jobs", needs="listJobs", nav=(20, "Jobs"))
async def monitor(visit: Visit) -> Response:
    query, status, error = visit.query, 200, ""
    found: dict[str, Any] = {"jobs": [], "counts": {}, "exact": True, "newer": "", "older": ""}
    try:
        if job_id := query.number("id"):
            await visit.call("getJobStatus", id=job_id)
            return visit.redirect(f"/jobs/{job_id}")
        found = await _find(visit)
    except (BadInput, NotFound, NotPermitted) as refusal:
        status, error = explain(refusal)[0], refusal.message
    chosen, is_archive = ",".join(query.all("status")), job_filters.is_archive(query)
    return await visit.page(
        "jobs.html",
        status,
        error=error,
        chosen=chosen,
        states=list(({chosen: chosen} | _STATES if chosen not in _STATES else _STATES).items()),
        is_archive=is_archive,
        is_filtered=any(query.get(name) for name in job_filters.NAMES if name != "archived"),
        actions=allowed(visit, ["reschedule"] if is_archive else BULK),
        **found,
    )


async def _find(visit: Visit) -> dict[str, Any]:
    filters = job_filters.arguments_of(visit.query)
    before, after = visit.query.number("before"), visit.query.number("after")
    # One more than is shown tells whether a page follows.
    jobs = await visit.call("listJobs", **filters, limit=ROWS + 1, before=before, after=after)
    if after and len(jobs) <= ROWS:
        before, after, jobs = 0, 0, await visit.call("listJobs", **filters, limit=ROWS + 1)
    has_older = bool(after) or len(jobs) > ROWS
    jobs = jobs[-ROWS:] if after else jobs[:ROWS]
    if has_older or before:
        counted = await visit.call("getJobCounts", **filters)
    else:  # these are all, and a search that finds little is the slowest kind
        counted = {"counts": Counter(job["Status"] for job in jobs), "exact": True}
    newest = jobs[0]["JobID"] if jobs else before - 1
    return {
        "jobs": jobs,
        "newer": visit.url(before=0, after=newest) if before or after else "",
        "older": visit.url(before=jobs[-1]["JobID"], after=0) if has_older else "",
        **counted,
    }
