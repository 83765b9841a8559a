"""The browser's cookies: its own secret, its session, and a message that waits for the next page.

A browser sends a cookie to every port of its host, but only under the cookie's path. So a session's pages are
under `/s/KEY`, with a key that a server on another port can't know, and its cookie is for that path.
"""

import base64
import hashlib
import hmac
import re
from typing import Literal, NamedTuple

import msgspec

from dirac_wms.api.http.request import Exchange

Tone = Literal["good", "info", "warn", "bad"]

# A cookie holds 4 kB, after base64.
_MESSAGE_BYTES = 2400
_MESSAGE_SECONDS = 60
_BASE = re.compile("/s/[0-9a-f]{32}(?=/|$)")


class Message(NamedTuple):
    text: str
    tone: Tone = "good"


def sign(secret: str, text: str) -> str:
    return hmac.new(secret.encode(), text.encode(), hashlib.sha256).hexdigest()


def base_of(route: str) -> str:
    """The `/s/KEY` that it starts with, if any."""
    return found[0] if (found := _BASE.match(route)) else ""


def same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


class Cookies:
    def __init__(self, exchange: Exchange, public_url: str) -> None:
        secure = public_url.startswith("https:") or exchange.isSecure()
        # Cookies ignore ports. Servers behind one proxy have one URL, and so share theirs.
        server = hashlib.sha256(public_url.encode()).hexdigest()[:10]
        self._browser_name = f"{'__Host-' * secure}dirac-wms-{server}-browser"
        self._name = f"{'__Secure-' * secure}dirac-wms-{server}"
        self._flags = f"HttpOnly; SameSite=Lax{'; Secure' * secure}"
        # Python's own parser gives up at another application's odd cookie.
        pairs = [pair.strip().partition("=") for pair in exchange.header("Cookie").split(";")]
        # Of two with one name, the first has the longer path.
        self._sent = {name: value for name, _, value in reversed(pairs)}
        self.base = base_of(exchange.route)
        # It signs nobody in. It is what the sign-in form's CSRF token is made from.
        self.browser_secret = self._sent.get(self._browser_name, "")
        session, _, seal = self._sent.get(self._name, "").partition(".")
        self.session = session if self.base and same(seal, self._seal(session)) else ""

    def keep_browser_secret(self) -> str:
        """The value for Set-Cookie."""
        return f"{self._browser_name}={self.browser_secret}; Path=/; {self._flags}"

    def keep_session(self, secret: str) -> str:
        """An empty secret removes the cookie."""
        if not secret:
            return f"{self._name}=; {self._scope}; Max-Age=0"
        return f"{self._name}={secret}.{self._seal(secret)}; {self._scope}"

    @property
    def _scope(self) -> str:
        return f"Path={self.base}/; {self._flags}"

    def _seal(self, session: str) -> str:
        """A neighbouring host can plant a cookie of its own session, but can't touch a `__Host-` one."""
        return sign(session, f"seal {self.base} {self.browser_secret}")

    def keep_message(self, secret: str, message: Message | None) -> str:
        """Signed, so that nobody else can put words on a page. None removes it."""
        if not message:
            return f"{self._name}-message=; {self._scope}; Max-Age=0"
        text = message.text
        while len(data := msgspec.json.encode((text, message.tone))) > _MESSAGE_BYTES:
            text = f"{text[: min(len(text), _MESSAGE_BYTES) * 3 // 4]}…"
        value = base64.urlsafe_b64encode(data).decode()
        signed = f"{value}.{sign(secret, f'message {value}')}"
        return f"{self._name}-message={signed}; {self._scope}; Max-Age={_MESSAGE_SECONDS}"

    def message(self, secret: str) -> Message | None:
        value, _, signature = self._sent.get(f"{self._name}-message", "").partition(".")
        if not value or not same(signature, sign(secret, f"message {value}")):
            return None
        return msgspec.json.decode(base64.urlsafe_b64decode(value), type=Message)
