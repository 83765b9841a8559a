"""The pilots of the visitor's sites, and their logs."""

from dirac_wms.api.http.errors import explain
from dirac_wms.api.http.request import Response
from dirac_wms.api.portal.registry import Pages
from dirac_wms.api.portal.request import Visit
from dirac_wms.core.errors import BadInput, NotFound, NotPermitted
from dirac_wms.core.settings import unknown_name
from dirac_wms.services.matching.resources import PilotState

pages = Pages()

_ROWS = 50
_STATES = [state.value for state in PilotState]


@pages.get("/pilots", needs="listPilots", nav=(40, "Pilots"))
async def pilots(visit: Visit) -> Response:
    query, found, problem, status = visit.query, [], "", 200
    site, state, caller = query.get("site"), query.get("state").lower(), visit.context.caller
    known = [record["Site"] for record in await visit.call("listSites")]
    try:
        if state and state not in _STATES:
            raise BadInput(unknown_name("state", state[:50], _STATES))
        found = await visit.call(
            "listPilots", site=site, state=state, limit=_ROWS + 1, before=query.number("before")
        )
        if site and not found and site not in known:
            raise BadInput(unknown_name("site", site, known))
    except (BadInput, NotPermitted) as error:
        problem, status = str(error), explain(error)[0]
    return await visit.page(
        "pilots.html",
        status,
        pilots=found[:_ROWS],
        older=visit.url(before=found[_ROWS - 1]["PilotID"]) if found[_ROWS:] else "",
        problem=problem,
        sites=[("", "Any"), *((name, name) for name in (known if caller.is_operator else caller.sites))],
        states=[("", "Any"), *((name, name.capitalize()) for name in _STATES)],
    )


@pages.get("/pilots/{id}", needs="getPilotLog")
async def pilot(visit: Visit, pilot_id: int) -> Response:
    if not (found := await visit.call("listPilots", ids=[pilot_id])):
        raise NotFound(f"there is no pilot {pilot_id} at your sites")
    try:
        log, why_none = await visit.call("getPilotLog", id=pilot_id), ""
    except NotFound as error:
        log, why_none = None, str(error)
    return await visit.page("pilot.html", pilot=found[0], log=log, why_none=why_none)


@pages.get("/pilots/{id}/log", needs="getPilotLog")
async def pilot_log(visit: Visit, pilot_id: int) -> Response:
    log = await visit.call("getPilotLog", id=pilot_id)
    return visit.download(f"pilot-{pilot_id}.log", log["Text"].encode())
