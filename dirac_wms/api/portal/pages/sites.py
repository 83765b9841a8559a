"""The sites with their CEs and bad nodes. Operators ban, drain and reopen them here."""

from collections import defaultdict
from typing import Any

from dirac_wms.api.http.request import Response
from dirac_wms.api.portal.registry import Pages
from dirac_wms.api.portal.request import Visit
from dirac_wms.core.errors import BadInput, NotFound
from dirac_wms.services.matching.sites import SiteState

pages = Pages()

_DONE = {
    SiteState.ACTIVE.value: "{} is open again.",
    SiteState.BANNED.value: "{} is banned: it gets no new job or pilot.",
    SiteState.DRAINING.value: "{} is draining: its pilots leave as soon as they are idle.",
}


@pages.get("/sites", needs="listSites", nav=(30, "Sites"))
async def sites(visit: Visit) -> Response:
    return await _show(visit)


@pages.post("/sites", needs="setSiteState")
async def set_state(visit: Visit) -> Response:
    site, state, reason = (visit.form.get(name) for name in ("site", "state", "reason"))
    evict = bool(visit.form.get("evict")) and state != SiteState.ACTIVE
    try:
        if state != SiteState.ACTIVE and not reason:
            raise BadInput("give a reason: users see it when they ask why their jobs wait")
        await visit.call("setSiteState", site=site, state=state, reason=reason, evict=evict)
    except BadInput as error:
        return await _show(visit, str(error))
    return visit.redirect("/sites", _DONE[state].format(site) + " Its jobs were rescheduled." * evict)


@pages.post("/sites/release", needs="releaseNode")
async def release_node(visit: Visit) -> Response:
    node = visit.form.get("node")
    try:
        await visit.call("releaseNode", node=node)
    except NotFound:
        return visit.redirect("/sites", f"{node} is not quarantined.", "info")
    return visit.redirect("/sites", f"{node} takes jobs again.")


async def _show(visit: Visit, problem: str = "") -> Response:
    nodes: dict[str, list[Any]] = defaultdict(list)
    for node in await visit.call("listNodes") if visit.may("listNodes") else ():
        nodes[node["Node"].partition("/")[0]].append(node)
    found = await visit.call("listSites")
    is_placed = any(site["Site"] == visit.form.get("site") for site in found)
    status = 400 if problem else 200
    return await visit.page(
        "sites.html", status, sites=found, nodes=nodes, problem=problem, is_placed=is_placed
    )
