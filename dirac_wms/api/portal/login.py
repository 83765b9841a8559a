"""Signing in and out."""

import asyncio
import re
import secrets
from urllib.parse import urlencode

from dirac_wms.api.http.auth import look_up
from dirac_wms.api.http.request import Response
from dirac_wms.api.portal.cookies import base_of
from dirac_wms.api.portal.request import Visit, local_path
from dirac_wms.core.errors import NotAuthenticated, NotPermitted
from dirac_wms.services.auth.sessions import LINK_PREFIX, SESSION_PREFIX
from dirac_wms.services.wms import Wms
from dirac_wms.wire.endpoint import Endpoint

SIGN_IN = "/sign-in"
SIGN_OUT = "/sign-out"
_LINK = re.compile(f"{LINK_PREFIX}[0-9a-f]+")


def turn_away(visit: Visit) -> Response:
    if visit.is_refresh:
        # The form would set a new cookie, under a sign-in that is going on in another tab.
        return Response(status=401, headers={"WWW-Authenticate": "Bearer"})
    here = visit.url() if visit.exchange.only_reads else "/"
    visit.cookies.base = ""  # it may be that of whoever shared the address
    return visit.redirect(f"{SIGN_IN}?{urlencode({'next': here})}")


async def show_form(visit: Visit, error: str = "") -> Response:
    cookies = visit.cookies
    is_new = not cookies.browser_secret
    visit.secret = cookies.browser_secret = cookies.browser_secret or secrets.token_hex(24)
    target = local_path(visit.form.get("next") or visit.query.get("next"))
    response = await visit.page("sign_in.html", 403 if error else 200, error=error, target=target)
    if is_new:
        response.headers["Set-Cookie"] = cookies.keep_browser_secret()
    return response


async def sign_in(visit: Visit, wms: Wms) -> Response:
    cookies = visit.cookies
    try:
        if not cookies.browser_secret:
            raise NotPermitted("the browser sent no cookie, and the portal needs one")
        visit.secret = cookies.browser_secret
        visit.require_csrf(visit.form.get("csrf"))
        secret = await _new_session(wms, visit.form.get("token"))
    except (NotAuthenticated, NotPermitted) as error:
        return await show_form(visit, error.message)
    if cookies.session:
        await asyncio.to_thread(wms.sessions.end, cookies.session)
    # Never the address's base, which whoever sent the browser here could have chosen.
    cookies.base = base_of(visit.form.get("base")) or f"/s/{secrets.token_hex(16)}"
    response = visit.redirect(visit.form.get("next"))
    response.headers["Set-Cookie"] = cookies.keep_session(secret)
    return response


async def _new_session(wms: Wms, given: str) -> str:
    """From a token, a login string, or a link with or without its address."""
    if not given:
        raise NotAuthenticated("give a token or a link")
    if link := _LINK.search(given):
        return await asyncio.to_thread(wms.sessions.redeem, link[0])
    try:
        token = Endpoint.from_login_string(given).token
    except ValueError:
        token = given
    return await asyncio.to_thread(wms.sessions.begin, await look_up(wms.tokens, token))


async def sign_out(visit: Visit, wms: Wms) -> Response:
    visit.require_csrf(visit.form.get("csrf"))
    if visit.secret.startswith(SESSION_PREFIX):
        await asyncio.to_thread(wms.sessions.end, visit.secret)
    removal, visit.cookies.base = visit.cookies.keep_session(""), ""
    response = visit.redirect(SIGN_IN)
    response.headers["Set-Cookie"] = removal
    return response
