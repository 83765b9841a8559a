"""A storage element on a WebDAV server that takes bearer tokens, such as XRootD, dCache or StoRM."""

import contextlib
import io
import json
import logging
import os
import re
import ssl
import time
from collections.abc import Callable, Iterator, Mapping, Set
from email.message import Message
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO
from urllib.parse import quote

import jwt

from dirac_wms.core.bearer_token import discover_token
from dirac_wms.core.errors import BadInput, NotFound, Unavailable
from dirac_wms.storage.authorities import read_authorities
from dirac_wms.storage.element import (
    ElementSettings,
    StorageElement,
    absent,
    misconfigured,
    parse_adler32,
    split_path,
    trouble,
    without_query,
)
from dirac_wms.storage.macaroons import Macaroon
from dirac_wms.wire.checksums import Checksums
from dirac_wms.wire.errors import Refused, WireError
from dirac_wms.wire.presigned import ServerFault, Silent, Transfer, trusting
from dirac_wms.wire.staging import FileToken, Place

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

log = logging.getLogger(__name__)

# A pilot asks just before a transfer, which may then take any time. The rest is for clocks that differ.
_MACAROON_SECONDS = 900
# How long it relies on the CAs that it read, and on having found that there are no macaroons.
_REMEMBER_SECONDS = 600
# A busy XRootD 5.5 never answers one in several hundred requests for a checksum that it has yet to compute.
# It answers the next one, so we ask again after these waits, and only then wait for the whole time-out.
_DIGEST_WAITS_SECONDS = (2.0, 5.0)
_CHUNK_BYTES = 256 * 1024
_READING = frozenset({"DOWNLOAD"})
# To replace a damaged copy, XRootD wants MANAGE and dCache wants DELETE.
_WRITING = frozenset({"UPLOAD", "MANAGE", "DELETE"})
_NO_PARENT = (404, 409)
_PROPERTIES = (
    b'<?xml version="1.0" encoding="utf-8"?>'
    b'<propfind xmlns="DAV:"><prop><resourcetype/><getcontentlength/></prop></propfind>'
)


class WebDavElement(StorageElement):
    own_checksum = "adler32"
    registers_unread = True

    def __init__(self, settings: ElementSettings) -> None:
        self.name = settings.name
        self._settings = settings
        _, _, host, *folders = settings.url.split("/")
        self._origin = f"https://{host}"
        self._root = "".join(f"/{folder}" for folder in folders if folder)
        self._no_macaroons_until: dict[bool, float] = {}  # for writing, and for reading
        if not settings.token_file:
            raise misconfigured(settings, "it needs a token_file, which holds the server's bearer token")
        try:
            self._known_authorities = (time.monotonic(), self._read_authorities())
        except (OSError, ValueError) as error:
            raise misconfigured(settings, f"its CAs can't be read: {error}") from None

    def open(self, path: str) -> BinaryIO:
        # The answer to a GET of a folder is a web page.
        self.size(path)
        with contextlib.ExitStack() as on_failure, self._errors("read", path):
            transfer = on_failure.enter_context(self._transfer(self._full(path)))
            reply = transfer.request("GET")

            def read(size: int) -> bytes:
                with self._errors("read", path):
                    return transfer.read(reply, size)

            return io.BufferedReader(_File(read, on_failure.pop_all().close), _CHUNK_BYTES)

    def _write(self, path: str, source: Path) -> None:
        full = self._full(path)

        def chunks() -> Iterator[bytes]:
            content.seek(0)
            return iter(lambda: content.read(_CHUNK_BYTES), b"")

        with self._errors("write", path), source.open("rb") as content, self._transfer(full) as transfer:
            size = os.fstat(content.fileno()).st_size
            try:
                transfer.put(chunks, size)
            except Refused as refusal:
                if refusal.status not in _NO_PARENT:
                    raise
                self._make_folder(full.rpartition("/")[0])
                transfer.put(chunks, size)

    def size(self, path: str) -> int:
        full, headers = self._full(path), {"Depth": "0", "Content-Type": "application/xml"}
        with self._errors("read", path):
            text = self._ask("PROPFIND", full, headers, _PROPERTIES).decode(errors="replace")
        # Not by an XML parser, since XRootD leaves `&` and `<` in names as they are.
        text = re.sub(r"(?s)<(\w+:)?href\b.*</(\w+:)?href>", "", text)
        if re.search(r"<(\w+:)?collection\b", text):
            raise absent(self.name, path)
        if not (found := re.search(r"<(?:\w+:)?getcontentlength\b[^>]*>\s*([0-9]+)\s*<", text)):
            raise trouble(self.name, "read", path, "its answer to PROPFIND gives no size: is it WebDAV?")
        return int(found[1])

    def stated(self, path: str) -> Checksums:
        with self._errors("read", path):
            try:
                headers = self._digest_headers(self._full(path))
            except (Refused, ServerFault):
                # A refusal of HEAD gives no reason. A read does, unless only the checksum is refused.
                return {}
        digests = (each.partition("=") for each in ",".join(headers.get_all("Digest", [])).split(","))
        adler32 = next((value for name, _, value in digests if name.strip().lower() == "adler32"), "")
        adler32, size = parse_adler32(adler32), headers.get("Content-Length", "")
        return {"size": int(size), "adler32": adler32} if adler32 and size.isdecimal() else {}

    def _digest_headers(self, full: str) -> Message:
        def ask(seconds: float) -> Message:
            with self._transfer(full, silence_seconds=seconds) as transfer:
                return transfer.request("HEAD", {"Want-Digest": "adler32"}).headers

        for seconds in _DIGEST_WAITS_SECONDS:
            if seconds < self._settings.timeout_seconds:
                with contextlib.suppress(Silent):
                    return ask(seconds)
        return ask(self._settings.timeout_seconds)

    def delete(self, path: str) -> None:
        with contextlib.suppress(NotFound):
            # DELETE would take a whole folder.
            self.size(path)
            with self._errors("delete", path):
                self._ask("DELETE", self._full(path))

    def place(self, path: str, write: bool) -> Place:
        return Place(element=self.name, way="token", address=self._origin + quote(self._full(path)))

    def origin(self) -> str:
        return self._origin

    def file_token(self, path: str, write: bool) -> FileToken:
        full, activities = self._full(path), _WRITING if write else _READING
        if time.monotonic() < self._no_macaroons_until.get(write, 0):
            return {}
        with self._errors("get a macaroon for", path):
            token = self._issued(full, activities) or self._narrowed(full, activities)
            if not token:
                self._no_macaroons_until[write] = time.monotonic() + _REMEMBER_SECONDS
                doing = "write" if write else "read"
                log.warning(
                    "%s gives no trusted macaroon to %s a file, so the server moves them", self.name, doing
                )
                return {}
            if write:
                # Most servers make them by themselves, and the others refuse the pilot's PUT.
                with contextlib.suppress(Refused, ServerFault):
                    self._make_folder(full.rpartition("/")[0])
            return {"token": token, "authorities": self._authorities()}

    def _issued(self, full: str, activities: Set[str]) -> str:
        """What comes back is checked: StoRM's token has all of the caller's rights."""
        order = {"caveats": [_activity(activities)], "validity": f"PT{_MACAROON_SECONDS}S"}
        headers, tls = {"Content-Type": "application/macaroon-request"}, self._showing_certificate()
        with contextlib.suppress(Refused, ServerFault, ValueError, LookupError, TypeError, RecursionError):
            token: str = json.loads(self._ask("POST", full, headers, json.dumps(order).encode(), tls))[
                "macaroon"
            ]
            macaroon = Macaroon(token)
            # Only dCache's have an `iid`. XRootD adds the rights of the user whom a macaroon names.
            is_trusted = self._settings.trust_macaroons or macaroon.caveats("iid")
            if is_trusted and macaroon.allows_just(activities, full) and token != self._token():
                return token
        return ""

    def _narrowed(self, full: str, activities: Set[str]) -> str:
        """XRootD issues a useful one only to a certificate, but takes one that is made from our own."""
        if not self._settings.trust_macaroons:
            return ""
        end = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + _MACAROON_SECONDS))
        with contextlib.suppress(ValueError):
            token = Macaroon(self._token()).narrowed([_activity(activities), f"path:{full}", f"before:{end}"])
            if Macaroon(token).allows_just(activities, full):
                return token
        return ""

    def _make_folder(self, folder: str, with_parents: bool = True) -> None:
        try:
            if folder:
                self._ask("MKCOL", folder)
        except Refused as refusal:
            if refusal.status in _NO_PARENT and with_parents:
                self._make_folder(folder.rpartition("/")[0])
                self._make_folder(folder, with_parents=False)
            elif refusal.status != 405:  # it exists
                raise

    def _ask(
        self,
        method: str,
        full: str,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
        tls: ssl.SSLContext | None = None,
    ) -> bytes:
        with self._transfer(full, tls) as transfer:
            return transfer.read(transfer.request(method, headers, lambda: [body], len(body)), _CHUNK_BYTES)

    def _transfer(
        self, full: str, tls: ssl.SSLContext | None = None, silence_seconds: float = 0
    ) -> contextlib.closing[Transfer]:
        url, tls = self._origin + quote(full), tls or trusting(self._authorities())
        seconds = silence_seconds or self._settings.timeout_seconds
        return contextlib.closing(Transfer(url, self._token(), tls, seconds))

    def _full(self, path: str) -> str:
        split_path(path)
        return f"{self._root}/{without_query(path)}"

    def _token(self) -> str:
        try:
            if token := discover_token(self._settings.token_file):
                return token
        except BadInput as error:
            raise WireError(error.message) from None
        raise WireError(f"the token file {self._settings.token_file} is empty")

    def _read_authorities(self) -> str:
        text = read_authorities(self._settings)
        trusting(text)
        return text

    def _authorities(self) -> str:
        read_at, text = self._known_authorities
        if time.monotonic() > read_at + _REMEMBER_SECONDS:
            # The package that holds them may be half updated just now.
            with contextlib.suppress(OSError, ValueError):
                text = self._read_authorities()
            self._known_authorities = (time.monotonic(), text)
        return text

    def _showing_certificate(self) -> ssl.SSLContext | None:
        if not (file := self._settings.certificate_file):
            return None
        # Not the shared one. A proxy certificate is renewed daily, so it is read afresh.
        context = trusting.__wrapped__(self._authorities())
        try:
            context.load_cert_chain(file, password="")
        except OSError as error:
            raise WireError(f"its certificate_file {file} can't be used: {error.strerror}") from None
        return context

    @contextlib.contextmanager
    def _errors(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except (WireError, OSError) as error:
            status = error.status if isinstance(error, Refused) else 0
            # A path that leads through a file has no status of its own on XRootD.
            if action != "write" and (status in (404, 410) or str(error).endswith("; not a directory")):
                raise absent(self.name, path) from None
            cause = error.strerror if isinstance(error, OSError) else error
            raise self._trouble(action, path, cause, is_denial=status in (401, 403)) from None

    def _trouble(self, action: str, path: str, cause: object, is_denial: bool) -> Unavailable:
        # Servers answer an expired token just as they do a stranger's.
        with contextlib.suppress(WireError):
            if is_denial and _has_expired(self._token()):
                cause = f"the token in {self._settings.token_file} has expired, and {cause}"
        return trouble(self.name, action, path, cause)


class _File(io.RawIOBase):
    def __init__(self, read: Callable[[int], bytes], close: Callable[[], None]) -> None:
        self._read = read
        self._close = close

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        data = self._read(len(view))
        view[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._close()
        super().close()


def _activity(activities: Set[str]) -> str:
    return f"activity:{','.join(sorted(activities))}"


def _has_expired(token: str) -> bool:
    with contextlib.suppress(jwt.PyJWTError, KeyError, TypeError):
        return bool(jwt.decode(token, options={"verify_signature": False})["exp"] <= time.time())
    with contextlib.suppress(ValueError):
        now = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime())
        return any(end[: len(now)] <= now for end in Macaroon(token).caveats("before"))
    return False
