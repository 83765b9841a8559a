"""Fetches a pilot and its files, verifies every byte, and becomes that pilot.

    python3 bootstrap.py SETTINGS_FILE PILOT_MANIFEST [MANIFEST...]

The manifests are given by their SHA-256. This file travels alone, so it imports nothing of ours, and it
keeps to syntax that lets an old Python get as far as saying that it is too old.
"""

# ruff: noqa: UP006, UP035, UP036
import contextlib
import hashlib
import json
import os
import stat
import sys
import time
from typing import Any, Callable, Dict, Iterator, List, Optional

# What the bootstrap has said, so that the log which the pilot sends begins with it.
LOG_VARIABLE = "DIRAC_WMS_BOOTSTRAP_LOG"
SPOOL_NAME = "startup.{}"  # by hash

_MANIFEST_BYTES = 1024 * 1024
_SILENCE_SECONDS = 15.0
_SLOWEST_BYTES_A_SECOND = 64 * 1024
# The pauses before further tries, while no source answers at all, as when the server restarts.
_PAUSES_SECONDS = (1, 2, 4, 8, 15, 30, 60)
# For each of a relay's several addresses, most of which may drop a worker's packets.
_TRIAL_SECONDS = 3.0
_UNUSED_SECONDS = 30 * 24 * 3600


class Unfetched(Exception):
    """No source has the right bytes. The message says what each one did."""


class _Busy(OSError):
    def __init__(self, message: str, asked_seconds: int) -> None:
        super().__init__(message)
        # Pilots that were refused together must not all come back together.
        self.seconds = asked_seconds * (1 + os.urandom(1)[0] / 255)


class _Wrong(Exception):
    """A source answered, so asking it again wouldn't help."""


class Store:
    """Files by their hash. `settings` are a PilotConfig's, and `spare` is a folder of the caller's own."""

    def __init__(
        self,
        settings: Dict[str, Any],
        spare: str,
        say: Callable[[str], object],
        pause: Callable[[float], object] = time.sleep,
    ) -> None:
        self._say = say
        self._pause = pause
        self._patience_seconds = min(settings["give_up_seconds"], settings["max_idle_seconds"])
        urls = _in_any_order(settings["files_url"] or settings["url"])
        # Each is a URL and a proxy. The server's own port has the files too, so it is the last resort.
        self._sources = [
            (url, proxy) for proxy in settings["proxies"] for url in sorted(urls) if url.startswith("http:")
        ]
        # A pilot that an earlier release has queued lacks this setting.
        self._relay = settings.get("relay")
        # A relay leads only to the server's own port.
        direct = ([] if self._relay else urls) + _in_any_order(settings["url"])
        self._sources += [(url, "") for url in dict.fromkeys(direct)]
        self._spool = settings["files_spool"]
        parent = settings["files_cache"] or os.path.dirname(settings["scratch"])
        name = f"dirac-wms-cache-{os.geteuid()}"
        self.folder = os.path.join(os.environ.get("TMPDIR") or "/tmp", os.path.expanduser(parent), name)
        self._spare = os.path.join(spare, name)
        if not self._spool and not _is_private(self.folder):
            self._do_without_cache("it can't be made private")

    def manifest(self, sha256: str) -> Any:
        return json.loads(self.read(sha256, _MANIFEST_BYTES, "a manifest"))

    def read(self, sha256: str, most: int, name: str) -> bytes:
        """Only ever the right bytes, which are then in `folder` too. Raises Unfetched or OSError."""
        if self._spool:
            data = _verified(os.path.join(self._spool, SPOOL_NAME.format(sha256)), sha256, most)
            if data is None:
                raise Unfetched(f"{name} is missing from the spool, or has been altered")
            return data
        path = os.path.join(self.folder, sha256)
        data = _verified(path, sha256, most)
        if data is not None:
            with contextlib.suppress(OSError):
                os.utime(path)
            return data
        data = self._fetch(sha256, most, name)
        try:
            _save(path, data)
        except OSError as error:
            if self.folder == self._spare:
                raise
            self._do_without_cache(f"it can't be written: {error.strerror}")
            _save(os.path.join(self.folder, sha256), data)
        return data

    def prune(self) -> None:
        for name in [] if self._spool else os.listdir(self.folder):
            with contextlib.suppress(OSError):
                if os.stat(os.path.join(self.folder, name)).st_mtime < time.time() - _UNUSED_SECONDS:
                    os.unlink(os.path.join(self.folder, name))

    def _do_without_cache(self, cause: str) -> None:
        self._say(f"Not using {self.folder} as a cache, since {cause}")
        self.folder = self._spare
        os.makedirs(self.folder, 0o700, exist_ok=True)

    def _fetch(self, sha256: str, most: int, name: str) -> bytes:
        import http.client

        give_up_at = time.monotonic() + self._patience_seconds
        for pause in (*_PAUSES_SECONDS, float("inf")):
            causes, hopeless = [], True
            for source in list(self._sources):
                url, proxy = source
                way = f"through the proxy {proxy.rpartition('@')[2]}" if proxy else f"from {url}"
                relay = None if proxy else self._relay
                way += " through the agent's relay" if relay else ""
                try:
                    data = b"".join(_download(f"{url}/pilot-files/{sha256}", proxy, relay, most))
                    if hashlib.sha256(data).hexdigest() != sha256:
                        raise _Wrong("it has been altered")
                except (OSError, ValueError, http.client.HTTPException, _Wrong) as error:
                    hopeless = hopeless and (isinstance(error, _Wrong) or bool(proxy))
                    if isinstance(error, _Busy):
                        pause = max(pause, error.seconds)
                    causes.append(f"{way}: {getattr(error, 'reason', error)}")
                    self._say(f"Refused or missed {name} {causes[-1]}")
                    # It goes last, so that a dead proxy costs one time-out and not one for each file.
                    self._sources.remove(source)
                    self._sources.append(source)
                else:
                    self._say(f"Fetched {name} ({len(data)} bytes) {way}")
                    return data
            if hopeless or time.monotonic() + pause > give_up_at:
                break
            self._pause(pause)
        raise Unfetched(f"{name} can't be fetched {'; '.join(causes)}")


def _in_any_order(urls: str) -> List[str]:
    """So that pilots spread over several servers. A proxy is asked in one order, to cache each file once."""
    return sorted(filter(None, urls.split(",")), key=lambda _: os.urandom(4))


def _open(url: str, proxy: str, relay: Optional[Dict[str, Any]]) -> Any:
    import http.client
    import ssl
    import urllib.parse
    import urllib.request

    # The hash is the proof and no token is sent, so it doesn't matter whose certificate this is.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if relay:
        parts, is_secure = urllib.parse.urlsplit(url), url.startswith("https:")
        host, port = parts.hostname or "", parts.port or (443 if is_secure else 80)
        line, sock = http.client.HTTPConnection(host, port), _tunnel(relay, _authority(host, port))
        line.sock = context.wrap_socket(sock, server_hostname=host) if is_secure else sock
        # The reply keeps the connection open until it is closed itself.
        with line.sock:
            line.request("GET", parts.path)
            return line.getresponse()
    request, opener = urllib.request.Request(url), urllib.request.OpenerDirector()
    if proxy:
        request.set_proxy(urllib.parse.urlsplit(proxy).netloc, "http")
    if url.startswith("https:"):
        if own := proxy_for_tls(url):
            opener.add_handler(urllib.request.ProxyHandler({"https": own}))
        opener.add_handler(urllib.request.HTTPSHandler(context=context))
    else:
        opener.add_handler(urllib.request.HTTPHandler())
    return opener.open(request, timeout=_SILENCE_SECONDS)


def proxy_for_tls(url: str) -> str:
    """By the rule of wire/proxies.py, since urllib's knows no networks."""
    import ipaddress
    import urllib.parse

    proxy, rules = (
        (os.environ.get(name.lower()) or os.environ.get(name) or "").strip()
        for name in ("HTTPS_PROXY", "NO_PROXY")
    )
    parts = urllib.parse.urlsplit(url)
    host, port = (parts.hostname or "").rstrip("."), f":{parts.port or 443}"
    for rule in rules.lower().replace(",", " ").split():
        with contextlib.suppress(ValueError):
            if "/" in rule and ipaddress.ip_address(host) in ipaddress.ip_network(rule, strict=False):
                return ""
        has_port = rule.endswith(port) and (rule.count(":") == 1 or "]" in rule)
        domain = (rule[: -len(port)] if has_port else rule).lstrip("*").strip(".[]")
        if rule == "*" or host == domain or host.endswith(f".{domain}"):
            return ""
    return proxy


def _tunnel(relay: Dict[str, Any], target: str) -> Any:
    """A socket, had as wire/relay.py says. The address that gave it is moved to the front."""
    import hmac
    import http.client
    import socket

    hosts, causes = relay["hosts"], []
    for host in list(hosts):
        nonce, dialled = os.urandom(16).hex(), _authority(host, relay["port"])
        ours, proof = (
            hmac.digest(relay["secret"].encode(), f"{role} {nonce} {dialled} {target}".encode(), "sha256")
            for role in ("pilot", "relay")
        )
        head = f"CONNECT {target} HTTP/1.1\r\nProxy-Authorization: Dirac-Wms {nonce}.{ours.hex()}\r\n\r\n"
        try:
            seconds = _TRIAL_SECONDS if hosts[1:] else _SILENCE_SECONDS
            with socket.create_connection((host, relay["port"]), seconds) as sock:
                sock.settimeout(_SILENCE_SECONDS)
                sock.sendall(head.encode())
                with http.client.HTTPResponse(sock, method="CONNECT") as reply:
                    reply.begin()
                if reply.getheader("Proxy-Authentication-Info") != proof.hex():
                    raise OSError("what listens there doesn't know this pilot's secret")
                hosts.insert(0, hosts.pop(hosts.index(host)))
                if reply.status == 200:
                    return sock.dup()
        except (OSError, http.client.HTTPException) as error:
            causes.append(f"{dialled}: {getattr(error, 'strerror', None) or error}")
        else:
            raise OSError(f"the agent's relay won't connect to {target}: {reply.reason}")
    raise OSError(f"can't reach the agent's relay at {'; '.join(causes)}")


def _authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _download(url: str, proxy: str, relay: Optional[Dict[str, Any]], most: int) -> Iterator[bytes]:
    with _open(url, proxy, relay) as reply:
        began, size = time.monotonic(), 0
        if reply.status in (429, 503) and (asked := reply.getheader("Retry-After", "")[:3]).isdecimal():
            raise _Busy(f"the answer is {reply.status} {reply.reason}", int(asked))
        if reply.status != 200:
            may_pass = reply.status >= 500 or reply.status in (408, 429)
            raise (OSError if may_pass else _Wrong)(f"the answer is {reply.status} {reply.reason}")
        for chunk in iter(lambda: reply.read1(256 * 1024), b""):
            size += len(chunk)
            if size > most:
                raise _Wrong("it has been altered")
            if time.monotonic() > began + _SILENCE_SECONDS + size / _SLOWEST_BYTES_A_SECOND:
                raise OSError("it comes too slowly")
            yield chunk
        if reply.length:
            raise OSError("it was cut short")


def _save(path: str, data: bytes) -> None:
    part = f"{path}.{os.urandom(6).hex()}"
    try:
        with open(part, "xb") as file:
            file.write(data)
        os.rename(part, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(part)


def _verified(path: str, sha256: str, most: int) -> Optional[bytes]:
    try:
        with open(path, "rb") as file:
            data = file.read(most + 1)
    except OSError:
        return None
    return data if hashlib.sha256(data).hexdigest() == sha256 else None


def _is_private(folder: str) -> bool:
    """Another account could swap a file between its check and its use."""
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        found = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077


def _start(settings_file: str, hashes: List[str]) -> None:
    said = []

    def say(text: str) -> None:
        said.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")
        print(said[-1], end="", file=sys.stderr, flush=True)

    with open(settings_file, encoding="utf-8") as file:
        store = Store(json.load(file), os.path.dirname(os.path.abspath(settings_file)), say)
    pilot = store.manifest(hashes[0])["files"][0]
    store.read(pilot["sha256"], pilot["size"], pilot["name"])
    words = [sys.executable, "-I", "-S", "-X", "utf8", os.path.join(store.folder, pilot["sha256"])]
    try:
        files = [item for sha256 in hashes[1:] for item in store.manifest(sha256)["files"]]
        for item in files:
            store.read(item["sha256"], item["size"], item["name"])
        say(f"Verified the pilot and {len(files)} more files")
    except (OSError, Unfetched) as error:
        # Only the pilot can tell the server and hold the slot, and it verifies these again before any use.
        say(f"Verified the pilot, which must try again for the rest: {error}")
    os.environ[LOG_VARIABLE] = "".join(said)[-32768:]
    os.execv(words[0], [*words, settings_file, *hashes[1:]])


def main(arguments: List[str]) -> int:
    try:
        if sys.version_info < (3, 9):
            raise ValueError(f"it needs Python 3.9 or newer, not {sys.version.split()[0]}")
        if len(arguments) < 2 or any(
            len(word) != 64 or word.strip("0123456789abcdef") for word in arguments[1:]
        ):
            raise ValueError("the bootstrap's arguments are a settings file, and manifests' SHA-256 hashes")
        _start(arguments[0], arguments[1:])
    except (OSError, ValueError, Unfetched) as error:
        print(f"The pilot can't start: {error}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
