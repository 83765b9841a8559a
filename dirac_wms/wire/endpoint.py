"""Where a server is, and how the two ends know each other."""

from __future__ import annotations

import binascii
from collections.abc import Callable
from urllib.parse import urlsplit

MAX_SERVERS = 32
_PREFIX = "wms1."
_TO_WORD = bytes.maketrans(b"+/", b"-_")
_FROM_WORD = bytes.maketrans(b"-_", b"+/")


class Endpoint:
    """`fingerprint` is the SHA-256 of the certificate's DER. With none, a CA or the token must vouch.

    It changes when the server proves another one, and `on_new_fingerprint` is then called.

    `url` may list several servers of one system, by commas or blanks. `servers` has an endpoint for each,
    and `host`, `port`, `path` and `secure` are the first one's.

    Raises ValueError, naming the cause, if a part is malformed. No message or repr shows the token.
    """

    __slots__ = (
        "fingerprint",
        "host",
        "on_new_fingerprint",
        "path",
        "port",
        "secure",
        "servers",
        "token",
        "url",
        "was_proved",
    )

    def __init__(self, url: str, token: str, fingerprint: str = "") -> None:
        urls = split_urls(url) or [""]
        if len(urls) > MAX_SERVERS:
            raise ValueError(f"at most {MAX_SERVERS} servers' URLs can be given, not {len(urls)}")
        self.servers = [Endpoint(each, token, fingerprint) for each in urls] if urls[1:] else [self]
        self.url = urls[0]
        self.token = token.strip()
        self.fingerprint = fingerprint.strip().lower().replace(":", "")
        if "@" in self.url:
            raise ValueError("the server's URL can't hold a user name or a password")
        try:
            parts = urlsplit(self.url)
            port = parts.port
        except ValueError as error:
            raise ValueError(f"the server's URL {self.url[:200]!r} is malformed: {error}") from None
        plain = _is_word(self.url) and not parts.query and not parts.fragment
        if parts.scheme not in ("http", "https") or not parts.hostname or not plain:
            raise ValueError(f"the server's URL must look like https://HOST:PORT, not {self.url[:200]!r}")
        if not _is_word(self.token):
            raise ValueError("the token holds a blank or a character that no token has")
        if self.fingerprint and not _is_fingerprint(self.fingerprint):
            raise ValueError("a certificate's fingerprint is 64 hexadecimal digits")
        self.secure = parts.scheme == "https"
        self.host = parts.hostname
        self.port = port if port is not None else 443 if self.secure else 80
        self.path = parts.path
        self.url = ",".join(urls)
        self.was_proved = False
        self.on_new_fingerprint: Callable[[str], object] | None = None

    def learn(self, fingerprint: str) -> None:
        """Only a server that has been proved may be the source."""
        if fingerprint != self.fingerprint and _is_fingerprint(fingerprint):
            for each in (self, *self.servers):
                each.fingerprint = fingerprint
            if self.on_new_fingerprint:
                self.on_new_fingerprint(fingerprint)

    def carry_on_from(self, other: Endpoint) -> None:
        """Takes over what another endpoint of the same servers has learned of their certificate."""
        self.learn(other.fingerprint)
        self.was_proved, self.on_new_fingerprint = other.was_proved, other.on_new_fingerprint

    def shares_a_server_with(self, url: str) -> bool:
        """Whether `url` is of the same system, whose list of servers may have changed since."""
        return not set(split_urls(url)).isdisjoint(split_urls(self.url))

    def login_string(self) -> str:
        """One word that needs no quoting in a shell. It is as secret as the token."""
        data = f"{self.url} {self.token} {self.fingerprint}".encode()
        word = binascii.b2a_base64(data + _checksum(data), newline=False)
        return _PREFIX + word.translate(_TO_WORD).rstrip(b"=").decode()

    @classmethod
    def from_login_string(cls, text: str) -> Endpoint:
        """Forgives the quotes and line breaks that copying adds, and notices a string that was cut."""
        word = "".join(text.split()).strip("'\"")
        if not word.startswith(_PREFIX):
            raise ValueError(f"this is not a login string: one starts with {_PREFIX!r}")
        try:
            data = binascii.a2b_base64(word[len(_PREFIX) :].encode().translate(_FROM_WORD) + b"==")
        except ValueError:
            data = b""
        parts = data[:-4].decode("latin-1").split(" ")
        if len(parts) != 3 or data[-4:] != _checksum(data[:-4]):
            raise ValueError("the login string is cut short or mistyped: copy all of it again")
        return cls(*parts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Endpoint) and self.login_string() == other.login_string()

    def __hash__(self) -> int:
        return hash(self.url)

    def __repr__(self) -> str:
        return f"Endpoint({self.url!r}, <token>, {self.fingerprint!r})"


def split_urls(text: str) -> list[str]:
    return list(dict.fromkeys(word.rstrip("/") for word in text.replace(",", " ").split()))


def _is_fingerprint(text: str) -> bool:
    return len(text) == 64 and not text.strip("0123456789abcdef")


def _is_word(text: str) -> bool:
    return text.isascii() and text.isprintable() and " " not in text


def _checksum(data: bytes) -> bytes:
    return binascii.crc32(data).to_bytes(4, "big")
