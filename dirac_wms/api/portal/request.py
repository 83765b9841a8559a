"""One request for a portal page: its caller, its form and the responses that it can get."""

import asyncio
import re
from collections.abc import Generator, Sequence
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

import msgspec

from dirac_wms.api.http.request import Exchange, Response
from dirac_wms.api.operations import OPERATIONS
from dirac_wms.api.operations.service_routing import service_of
from dirac_wms.api.operations.table import Context
from dirac_wms.api.portal.cookies import Cookies, Message, Tone, same, sign
from dirac_wms.api.portal.registry import Page
from dirac_wms.api.portal.rendering import Renderer
from dirac_wms.core.errors import BadInput, NotPermitted

_HTML = "text/html; charset=utf-8"
_MOST_FIELDS = 2000
_TOO_LONG = re.compile(r"Expected `str` of length <= ([0-9]+)")
# Browsers read `//host` and `/\host` as another server, and drop blanks and control characters first.
_LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]{0,4000}")
# Text from users has its quotes escaped, so only a template's own attributes match.
_PAGE_ADDRESS = re.compile(rb' (?:href|action|formaction|data-follow|data-source)="(?=/(?!/|static/|api/))')


class Fields:
    """A query or a form, in which a name may repeat. What is missing is empty."""

    def __init__(self, pairs: Sequence[tuple[str, str]] = ()) -> None:
        self.pairs = list(pairs)

    @classmethod
    def parse(cls, text: str) -> "Fields":
        try:
            return cls(parse_qsl(text, max_num_fields=_MOST_FIELDS))
        except ValueError:
            raise BadInput(f"a form may have at most {_MOST_FIELDS} fields") from None

    def get(self, name: str, default: str = "") -> str:
        return next((value.strip() for key, value in reversed(self.pairs) if key == name), "") or default

    def all(self, name: str) -> list[str]:
        return [value for key, value in self.pairs if key == name]

    def number(self, name: str, default: int = 0) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text := self.get(name, str(default))):
            raise BadInput(f"{name} must be a whole number, not {text[:50]!r}")
        return int(text)


def local_path(target: str, default: str = "/") -> str:
    return target if _LOCAL_PATH.fullmatch(target) else default


class Visit:
    """Templates have it as `visit`. `context` is set once the visitor is known."""

    context: Context

    def __init__(self, exchange: Exchange, cookies: Cookies, renderer: Renderer) -> None:
        self.exchange = exchange
        self.cookies = cookies
        self.secret = cookies.session
        # Pages and templates know nothing of the base: it comes off here, and goes on again in the reply.
        self.path = exchange.route.removeprefix(cookies.base) or "/"
        self.query = self.form = Fields()
        self.navigation: list[Page] = []
        self._renderer = renderer

    @property
    def is_signed_in(self) -> bool:
        return hasattr(self, "context")

    @property
    def is_refresh(self) -> bool:
        """The page's script asks, and not a person."""
        return bool(self.exchange.header("X-Refresh"))

    @property
    def csrf(self) -> str:
        return sign(self.secret, "csrf")

    def require_csrf(self, given: str) -> None:
        if not self.secret or not same(given, self.csrf):
            raise NotPermitted("this form is out of date or came from elsewhere: load its page again")

    def may(self, operation: str) -> bool:
        try:
            OPERATIONS.find(operation, self.context.caller)
        except NotPermitted:
            return False
        return True

    async def call(self, name: str, /, **arguments: Any) -> Any:
        """Runs an operation, with its arguments as the API names them. Their types and limits are checked."""
        operation = OPERATIONS.find(name, self.context.caller)
        self.context.wms.services.require(service_of(f"/api/v1/{name}"))
        try:
            checked = msgspec.convert(arguments, operation.arguments, strict=False)
        except msgspec.ValidationError as error:
            problem, _, place = str(error)[:500].partition(" - at `$.")
            problem = _TOO_LONG.sub(r"this may have at most \1 characters", problem)
            raise BadInput(f"{place.rstrip('`') or name}: {problem}") from None
        return await operation.run(self.context, checked)

    def url(self, path: str = "", /, **changes: object) -> str:
        """This page's address or another path, with the present query but for `changes`. Empty ones go."""
        pairs = [(name, value) for name, value in self.query.pairs if name not in changes]
        pairs += [(name, str(value)) for name, value in changes.items() if value]
        return (path or self.path) + (f"?{urlencode(pairs)}" if pairs else "")

    async def page(self, template: str, status: int = 200, /, **values: Any) -> Response:
        message = None if self.is_refresh else self.cookies.message(self.secret)
        body = await asyncio.to_thread(self._render, template, {"visit": self, "message": message, **values})
        headers = {"Set-Cookie": self.cookies.keep_message(self.secret, None)} if message else {}
        return Response(body, status, _HTML, headers)

    def _render(self, template: str, values: dict[str, Any]) -> bytes:
        return _PAGE_ADDRESS.sub(
            rb"\g<0>" + self.cookies.base.encode(), self._renderer.render(template, values)
        )

    def redirect(self, target: str, message: str = "", tone: Tone = "good") -> Response:
        """To a page of this server, which shows the message once."""
        headers = {"Location": self.cookies.base + local_path(target)}
        if message:
            headers["Set-Cookie"] = self.cookies.keep_message(self.secret, Message(message, tone))
        return Response(status=303, content_type=_HTML, headers=headers)

    def download(
        self, name: str, content: bytes | Generator[bytes, None, None], size: int | None = None
    ) -> Response:
        """An attachment, which no browser renders."""
        plain = re.sub(r"[^A-Za-z0-9._-]", "_", name)
        encoded = quote(name, safe="", errors="replace")
        headers = {"Content-Disposition": f"attachment; filename=\"{plain}\"; filename*=UTF-8''{encoded}"}
        body, stream = (content, None) if isinstance(content, bytes) else (b"", content)
        return Response(body, 200, "application/octet-stream", headers, stream, size)
