"""The grid queues, with the shares and limits that decide which is served."""

from typing import Any

from dirac_wms.api.http.request import Response
from dirac_wms.api.portal import formats
from dirac_wms.api.portal.registry import Pages
from dirac_wms.api.portal.request import Visit
from dirac_wms.core.errors import BadInput
from dirac_wms.core.text import plural

pages = Pages()

_ROWS = 25
_LONGEST_NEED = 200
_UNSHOWN = ("priority", "pilot_level", "avoid_until")


@pages.get("/queues", needs="listQueues", nav=(50, "Queues"))
async def queues(visit: Visit) -> Response:
    owner, group, problem = visit.query.get("owner"), visit.query.get("group"), ""
    try:
        page = visit.query.number("page", 1)
    except BadInput as error:
        page, problem = 1, str(error)
    found, shares, limits = [await visit.call(name) for name in ("listQueues", "listShares", "listLimits")]
    found = [queue for queue in found if owner in ("", queue["Owner"]) and group in ("", queue["Group"])]

    def concerns(record: Any) -> bool:
        """A share or a limit that names nobody is everybody's."""
        pairs = ((owner, record["Owner"]), (group, record["Group"]))
        return all(not wanted or named in ("", wanted) for wanted, named in pairs)

    last = max(1, -(-len(found) // _ROWS))
    page = min(max(page, 1), last)
    return await visit.page(
        "queues.html",
        400 if problem else 200,
        problem=problem,
        total=len(found),
        queues=[(queue, _needs(queue["Needs"])) for queue in found[(page - 1) * _ROWS : page * _ROWS]],
        earlier=visit.url(page=page - 1) if page > 1 else "",
        later=visit.url(page=page + 1) if page < last else "",
        shares=list(filter(concerns, shares)),
        limits=list(filter(concerns, limits)),
    )


def _needs(needs: dict[str, Any]) -> list[str]:
    return [_need(name, value)[:_LONGEST_NEED] for name, value in needs.items() if name not in _UNSHOWN]


def _need(name: str, value: Any) -> str:
    if name in ("cores", "gpus"):
        return plural(value, "core" if name == "cores" else "GPU")
    if value is True:
        return name
    if name.endswith("_mb"):
        return f"{formats.size(value * 2**20)} {name.removesuffix('_mb')}"
    if name.endswith("seconds"):
        return f"{formats.duration(value)} {name.removesuffix('seconds').replace('_', ' ')}".strip()
    return f"{name.replace('_', ' ')}: {_plain(value)}"


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        value = list(value.items())
    if not isinstance(value, list | tuple):
        return str(value)
    return ", ".join(
        " ".join(map(_plain, item)) if isinstance(item, list | tuple) else str(item) for item in value
    )
