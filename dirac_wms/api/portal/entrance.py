"""Signing in and out."""

import asyncio
import re
import secrets
from urllib.parse import urlencode

from dirac_wms.api.callers import look_up
from dirac_wms.api.exchange import Response
from dirac_wms.api.portal.visit import Visit, local_path
from dirac_wms.core.errors import NotAuthenticated, NotPermitted
from dirac_wms.services.sessions import LINK_PREFIX, SESSION_PREFIX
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
    return visit.redirect(SIGN_IN + f"?{urlencode({'next': here})}" * (here != "/"))


async def show_form(visit: Visit, error: str = "") -> Response:
    # The form's CSRF token needs a secret too. Signing in replaces it.
    is_new = not visit.secret
    visit.secret = visit.secret or secrets.token_hex(24)
    target = local_path(visit.form.get("next") or visit.query.get("next"))
    response = await visit.page("sign_in.html", 403 if error else 200, error=error, target=target)
    if is_new:
        response.headers["Set-Cookie"] = visit.cookies.keep_secret(visit.secret)
    return response


async def sign_in(visit: Visit, wms: Wms) -> Response:
    try:
        if not visit.secret:
            raise NotPermitted("the browser sent no cookie, and the portal needs one")
        visit.require_csrf(visit.form.get("csrf"))
        secret = await _new_session(wms, visit.form.get("token"))
    except (NotAuthenticated, NotPermitted) as error:
        return await show_form(visit, error.message)
    if visit.secret.startswith(SESSION_PREFIX):
        await asyncio.to_thread(wms.sessions.end, visit.secret)
    response = visit.redirect(visit.form.get("next"))
    response.headers["Set-Cookie"] = visit.cookies.keep_secret(secret)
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
    response = visit.redirect(SIGN_IN)
    response.headers["Set-Cookie"] = visit.cookies.keep_secret("")
    return response
