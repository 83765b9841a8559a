"""The browser's two cookies: its secret, and a message that waits for the next page."""

import base64
import hashlib
import hmac
from typing import Literal, NamedTuple

import msgspec

from dirac_wms.api.exchange import Exchange

Tone = Literal["good", "info", "warn", "bad"]

# A cookie holds 4 kB, after base64.
_MESSAGE_BYTES = 2400
_MESSAGE_SECONDS = 60


class Message(NamedTuple):
    text: str
    tone: Tone = "good"


def sign(secret: str, text: str) -> str:
    return hmac.new(secret.encode(), text.encode(), hashlib.sha256).hexdigest()


def same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


class Cookies:
    def __init__(self, exchange: Exchange, public_url: str) -> None:
        secure = public_url.startswith("https:") or exchange.isSecure()
        # Cookies ignore ports. Servers behind one proxy have one URL, and so share theirs.
        server = hashlib.sha256(public_url.encode()).hexdigest()[:10]
        self._name = f"{'__Host-' * secure}dirac-wms-{server}"
        self._flags = f"Path=/; HttpOnly; SameSite=Lax{'; Secure' * secure}"
        # Python's own parser gives up at another application's odd cookie.
        pairs = (pair.strip().partition("=") for pair in exchange.header("Cookie").split(";"))
        self._sent = {name: value for name, _, value in pairs}
        self.secret = self._sent.get(self._name, "")

    def keep_secret(self, secret: str) -> str:
        """The value for Set-Cookie. An empty secret removes the cookie."""
        return f"{self._name}={secret}; {self._flags}{'' if secret else '; Max-Age=0'}"

    def keep_message(self, secret: str, message: Message | None) -> str:
        """Signed, so that nobody else can put words on a page. None removes it."""
        if not message:
            return f"{self._name}-message=; {self._flags}; Max-Age=0"
        text = message.text
        while len(data := msgspec.json.encode((text, message.tone))) > _MESSAGE_BYTES:
            text = f"{text[: min(len(text), _MESSAGE_BYTES) * 3 // 4]}…"
        value = base64.urlsafe_b64encode(data).decode()
        signed = f"{value}.{sign(secret, f'message {value}')}"
        return f"{self._name}-message={signed}; {self._flags}; Max-Age={_MESSAGE_SECONDS}"

    def message(self, secret: str) -> Message | None:
        value, _, signature = self._sent.get(f"{self._name}-message", "").partition(".")
        if not value or not same(signature, sign(secret, f"message {value}")):
            return None
        return msgspec.json.decode(base64.urlsafe_b64decode(value), type=Message)
