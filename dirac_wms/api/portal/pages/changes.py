"""Kill, hold, release and the rest, on the jobs that a form names or on all that pass the URL's filters."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from dirac_wms.api.http.request import Response
from dirac_wms.api.portal import job_filters
from dirac_wms.api.portal.actions import COMMANDS, outcome
from dirac_wms.api.portal.registry import Pages
from dirac_wms.api.portal.request import Visit, local_path
from dirac_wms.core.errors import BadInput, Conflict, NotFound
from dirac_wms.core.limits import PAGE_ROWS
from dirac_wms.core.records import JobRecord
from dirac_wms.core.states import FINAL

pages = Pages()

_SHOWN = 8


async def change(action: str, visit: Visit) -> Response:
    form = visit.form
    back = local_path(form.get("back"), visit.url("/jobs"))
    is_all = form.get("scope") == "all"
    try:
        if not is_all and not form.all("ids"):
            raise BadInput("no job is ticked")
        if action == "kill" and not form.get("sure"):
            return await _ask(visit, back, is_all)
        ids = await _matching(visit, action) if is_all else form.all("ids")
        if not ids:
            raise NotFound("no job matches any more")
        changes = await visit.call(f"{action}Jobs", ids=ids)
    except (BadInput, Conflict, NotFound) as error:
        return visit.redirect(back, error.message, "bad")
    return visit.redirect(back, *outcome(COMMANDS[action].verb, changes))


for _action in COMMANDS:
    pages.post(f"/jobs/{_action}", needs=f"{_action}Jobs")(partial(change, _action))


async def _matching(visit: Visit, action: str) -> list[int]:
    """All are found before any changes, which could bring others into the filter or take them out."""
    filters, before, ids = job_filters.arguments_of(visit.query), visit.form.number("below"), list[int]()
    while True:
        jobs = await visit.call("listJobs", **filters, limit=PAGE_ROWS, before=before)
        ids += (job["JobID"] for job in (_killable(jobs, filters) if action == "kill" else jobs))
        if len(jobs) < PAGE_ROWS:
            return ids
        before = jobs[-1]["JobID"]


def _killable(jobs: list[JobRecord], filters: dict[str, Any]) -> Iterator[JobRecord]:
    """Killing what is Running must not, through a Running parent, kill what is Waiting."""
    wanted = {word.strip().capitalize() for word in filters["status"].split(",") if word.strip()}
    for job in jobs:
        if not wanted or set(job.get("Subjobs", ())) <= wanted | FINAL:
            yield job


async def _ask(visit: Visit, back: str, is_all: bool) -> Response:
    if is_all:
        filters = job_filters.arguments_of(visit.query)
        newest = await visit.call("listJobs", **filters, limit=1000)
        jobs = list(_killable(newest, filters))
        # What is submitted while the question stands is not part of the answer.
        below, exact = newest[0]["JobID"] + 1 if newest else 1, len(newest) < 1000
    else:
        below, exact, jobs = 0, True, (await visit.call("getJobs", ids=visit.form.all("ids"))).items
    jobs = [job for job in jobs if job["Status"] not in FINAL]
    if exact and not jobs:
        return visit.redirect(back, "No job was killed: all have ended.", "info")
    return await visit.page("kill.html", jobs=jobs, shown=_SHOWN, exact=exact, below=below, back=back)
