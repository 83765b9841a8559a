"""What a page's script asks before it sends a form that has been typed in."""

import msgspec

from dirac_wms.api.http.request import Response
from dirac_wms.api.portal.registry import Pages
from dirac_wms.api.portal.request import Visit

pages = Pages()


@pages.get("/session", needs="whoAmI")
async def session(visit: Visit) -> Response:
    """Either may have changed since the page was made, by a sign-in in another tab."""
    return Response(msgspec.json.encode({"owner": visit.context.caller.owner, "csrf": visit.csrf}))
