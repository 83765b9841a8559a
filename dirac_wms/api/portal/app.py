"""Finds the page for a request, and lets nobody reach it without a session, the role and the CSRF token."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus

from dirac_wms.api.http.admission import Admission
from dirac_wms.api.http.auth import admit, token_of
from dirac_wms.api.http.errors import explain
from dirac_wms.api.http.request import Exchange, Response
from dirac_wms.api.operations import OPERATIONS
from dirac_wms.api.operations.table import Context
from dirac_wms.api.portal import login
from dirac_wms.api.portal.cookies import Cookies
from dirac_wms.api.portal.registry import Page, every_page
from dirac_wms.api.portal.rendering import STATIC_PATH, Renderer
from dirac_wms.api.portal.request import Fields, Visit
from dirac_wms.core.errors import NotAuthenticated, NotFound, NotPermitted, Unavailable
from dirac_wms.core.identity import Caller
from dirac_wms.services.auth.sessions import SESSION_PREFIX
from dirac_wms.services.wms import Wms

_FORM_BYTES = 128 * 1024
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class Portal:
    def __init__(
        self, wms: Wms, admission: Admission, context_of: Callable[[Caller], Context], url: str
    ) -> None:
        self._wms = wms
        self._admission = admission
        self._context_of = context_of
        self._url = url
        self._renderer = Renderer()
        self._pages = list(every_page())
        self._navigation = sorted((page for page in self._pages if page.nav), key=lambda page: page.nav or ())

    async def handle(self, exchange: Exchange) -> Response:
        visit = Visit(exchange, Cookies(exchange, self._url), self._renderer)
        try:
            response = await self._answer(visit)
        except NotAuthenticated:
            response = login.turn_away(visit)
        except Exception as error:
            response = await _error_page(visit, error)
        response.headers = _HEADERS | response.headers
        return response

    async def _answer(self, visit: Visit) -> Response:
        exchange = visit.exchange
        visit.query = Fields.parse(exchange.query_text)
        verb = "GET" if exchange.verb == "HEAD" else exchange.verb
        # Another port of this host is the same site to a cookie, but not to this header.
        if verb != "GET" and exchange.header("Sec-Fetch-Site") not in ("", "same-origin", "none"):
            raise NotPermitted("this form came from another site")
        if verb == "GET" and visit.path.startswith(STATIC_PATH):
            exchange.let_in(self._admission.admit_anonymous(exchange.address))
            return self._renderer.static(visit.path)
        if (verb, visit.path) == ("GET", login.SIGN_IN):
            exchange.let_in(self._admission.admit_anonymous(exchange.address))
            return await login.show_form(visit)
        if verb == "POST" and visit.path in (login.SIGN_IN, login.SIGN_OUT):
            exchange.let_in(self._admission.admit_anonymous(exchange.address))
            await _read_form(visit)
            act = login.sign_in if visit.path == login.SIGN_IN else login.sign_out
            return await act(visit, self._wms)
        for page in self._pages:
            if page.verb == verb and (arguments := page.arguments(visit.path)) is not None:
                await self._admit(visit)
                return await _open(visit, page, arguments)
        if visit.secret.startswith(SESSION_PREFIX):
            await self._admit(visit)
        else:
            exchange.let_in(self._admission.admit_anonymous(exchange.address))
        raise NotFound("there is no such page")

    async def _admit(self, visit: Visit) -> None:
        exchange = visit.exchange
        if visit.secret.startswith(SESSION_PREFIX):
            ticket = self._admission.admit_stranger(exchange.address, exchange.early_bytes)
            try:
                caller = await asyncio.to_thread(self._wms.sessions.caller, visit.secret)
            finally:
                ticket.give_back()
            exchange.let_in(self._admission.admit(caller))
            exchange.check_access = lambda: asyncio.to_thread(self._wms.sessions.caller, visit.secret)
        elif exchange.header("Authorization").lower().startswith("bearer "):
            # For scripts. Not Basic, which a browser would remember and which can't be signed out of.
            caller, visit.secret = (
                await admit(self._wms.tokens, self._admission, exchange),
                token_of(exchange),
            )
        else:
            raise NotAuthenticated("sign in first")
        visit.context = self._context_of(caller)
        visit.navigation = [page for page in self._navigation if visit.may(page.needs)]


async def _open(visit: Visit, page: Page, arguments: list[int | str]) -> Response:
    if page.path == "/" and visit.navigation and not visit.may(page.needs):
        return visit.redirect(visit.navigation[0].path)
    OPERATIONS.find(page.needs, visit.context.caller)
    if page.verb == "POST" and not page.streams:
        await _read_form(visit)
        visit.require_csrf(visit.form.get("csrf"))
    return await page.handler(visit, *arguments)


async def _read_form(visit: Visit) -> None:
    visit.form = Fields.parse((await visit.exchange.body(_FORM_BYTES)).decode(errors="replace"))


async def _error_page(visit: Visit, error: Exception) -> Response:
    status, known = explain(error)
    if isinstance(error, Unavailable):
        # A server that has no room for the request has none to draw a page.
        headers = {"Retry-After": str(known.details.get("retry_after", 1))}
        text = f"Try again in a moment: {known.message}.\n"
        return Response(text.encode(), status, "text/plain; charset=utf-8", headers)
    return await visit.page("error.html", status, heading=HTTPStatus(status).phrase, error=known.message)
