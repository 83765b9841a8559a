"""Carries pilots' connections to the server and its storage, for workers that reach only this machine.

It is an HTTP CONNECT proxy that admits callers as wire/relay.py says. It passes bytes on unread, so TLS and
the server's proof stay between the pilot and the far end.
"""

import asyncio
import contextlib
import hmac
import logging
import os
import re
import resource
import socket
import threading
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import SplitResult, urlsplit

from cachetools import TTLCache

from dirac_wms.agents import relay_ports
from dirac_wms.agents.relay_ports import KeptRelay
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput, Conflict
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import WireError
from dirac_wms.wire.proxies import proxy_for
from dirac_wms.wire.relay import PROOF_HEADER, SCHEME, RelayAccess, authority, signature

log = logging.getLogger(__name__)

_HEAD_BYTES = 8192
_CHUNK_BYTES = 64 * 1024
_AGENTS_OWN_DESCRIPTORS = 256
_KEEPALIVE_SECONDS = 120
_RETRY_SECONDS = 1.0
_REPEAT_WARNING_SECONDS = 3600
_REQUEST = re.compile(
    rf"CONNECT ([!-~]+) HTTP/1\.1\r\n(?:.*\r\n)*?Proxy-Authorization: {SCHEME} (\w+)\.(\w+)\r\n", re.ASCII
)


class Limits(NamedTuple):
    tunnels: int = 8192
    strangers: int = 256  # connections that have yet to show the secret, which are counted apart
    head_seconds: float = 10
    connect_seconds: float = 10
    idle_seconds: float = 12 * 3600  # the server is silent while it stores a large file


class _Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Relay:
    """Serves these CEs from a thread of its own until it is closed. Raises a WmsError if it can't listen.

    With no `state` folder, its secret and its ports are new and are not kept.
    """

    def __init__(
        self,
        ces: Iterable[CeSettings],
        server: Endpoint,
        state: Path | None,
        has_pilots: bool = False,
        limits: Limits = Limits(),  # noqa: B008
    ) -> None:
        self._kept = KeptRelay.load(state) if state else KeptRelay()
        self._limits = _fit_descriptors(limits)
        # By authority, the URL that decides on the proxy.
        self._servers = {authority(each.host, each.port): each.url for each in server.servers}
        self._storage: dict[str, str] | None = None
        self._listeners: list[socket.socket] = []
        self._taken: list[tuple[str, int]] = []
        self._places: dict[tuple[str, int], tuple[str, int]] = {}
        # By host, oldest first.
        self._strangers: dict[str, list[asyncio.Task[None]]] = {}
        self._tunnels = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._warned: TTLCache[str, bool] = TTLCache(256, _REPEAT_WARNING_SECONDS)
        try:
            # Given ports come first, so that none of them is chosen for another CE.
            for host, port in sorted({ce.relay_address for ce in ces}, key=lambda place: -place[1]):
                address = relay_ports.address_of(host)
                self._places[host, port] = address, self._listen(host, address, port, has_pilots)
            if state:
                self._kept.save(state)
        except BaseException:
            for listener in self._listeners:
                listener.close()
            raise
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="relay", daemon=True)
        self._thread.start()

    def access(self, ce: CeSettings) -> RelayAccess:
        """What that CE's pilots are told."""
        return _access(*self._places[ce.relay_address], self._kept.secret)

    def allow_storage(self, origins: Iterable[str]) -> None:
        """From any thread: the URLs that the server names, in place of those before."""
        self._storage = {authority(*_host_and_port(urlsplit(url))): url for url in origins}

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _listen(self, host: str, address: str, port: int, has_pilots: bool) -> int:
        """The port for new pilots."""
        if port:
            if not (sock := relay_ports.listen(address, port)):
                raise Conflict(f"the relay can't listen at {authority(address, port)}: the port is in use")
            self._listeners.append(sock)
            return port
        known = self._kept.ports.get(host, [])
        found = {each: relay_ports.listen(address, each) for each in (known if has_pilots else known[:1])}
        if not any(found.values()):
            sock = relay_ports.listen_at_a_new_port(address)
            found[sock.getsockname()[1]] = sock
        self._listeners += filter(None, found.values())
        if has_pilots:
            self._taken += [(address, each) for each, sock in found.items() if not sock]
        self._kept.ports[host] = ports = sorted(found, key=lambda each: not found[each])
        return ports[0]

    def _run(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._serve())

    async def _serve(self) -> None:
        for listener in self._listeners:
            self._spawn(self._accept(listener))
        for address, port in self._taken:
            self._spawn(self._regain(address, port))
        for address, port in self._places.values():
            log.info("The relay listens at %s", authority(address or "*", port))
        await self._closing.wait()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for listener in self._listeners:
            listener.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _regain(self, address: str, port: int) -> None:
        log.warning("Another program has the relay's port %d. Earlier pilots are cut off meanwhile", port)
        listener = None
        while not listener:
            await asyncio.sleep(_RETRY_SECONDS)
            with contextlib.suppress(BadInput):
                listener = relay_ports.listen(address, port)
        self._listeners.append(listener)
        log.info("The relay has its port %d again", port)
        await self._accept(listener)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                caller, (host, *_) = await self._loop.sock_accept(listener)
            except OSError as error:
                self._warn(f"The relay can't accept a connection: {error.strerror}")
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if sum(map(len, self._strangers.values())) >= self._limits.strangers:
                # A flood displaces only itself, since a pilot speaks as soon as it has connected.
                max(self._strangers.values(), key=len).pop(0).cancel()
            task = self._spawn(self._attend(caller, host))
            task.add_done_callback(partial(_close, caller))
            self._strangers.setdefault(host, []).append(task)
            await asyncio.sleep(0)

    async def _attend(self, caller: socket.socket, host: str) -> None:
        with contextlib.suppress(OSError):
            try:
                async with asyncio.timeout(self._limits.head_seconds):
                    head = await self._read_head(caller)
            finally:
                others = [one for one in self._strangers.pop(host, ()) if one is not asyncio.current_task()]
                if others:
                    self._strangers[host] = others
            own_host, own_port, *_ = caller.getsockname()
            dialled = authority(own_host.removeprefix("::ffff:"), own_port)
            target, nonce, shown = match.groups() if (match := _REQUEST.match(head)) else ("", "", "")
            sign = partial(signature, self._kept.secret, nonce=nonce, dialled=dialled, target=target)
            if not hmac.compare_digest(shown, sign("pilot")):
                await self._reply(caller, 407, "Only for pilots", f"Proxy-Authenticate: {SCHEME}")
                return
            proof = f"{PROOF_HEADER}: {sign('relay')}"
            try:
                await self._tunnel(caller, target, proof)
            except _Refusal as refusal:
                self._warn(f"The relay won't connect a pilot to {target[:300]}: {refusal}")
                await self._reply(caller, refusal.status, str(refusal), proof)

    async def _tunnel(self, caller: socket.socket, target: str, proof: str) -> None:
        storage = self._storage
        if not (url := self._servers.get(target) or (storage or {}).get(target)):
            if storage is None:
                raise _Refusal(503, "the server has yet to name its storage")
            raise _Refusal(403, "that is neither the server nor its storage")
        if self._tunnels >= self._limits.tunnels:
            raise _Refusal(503, f"it already carries {self._limits.tunnels} connections")
        self._tunnels += 1
        try:
            with contextlib.ExitStack() as sockets:
                far = await self._reach(urlsplit(url), target, sockets)
                await self._reply(caller, 200, "Connected", proof)
                await self._carry(caller, far)
        finally:
            self._tunnels -= 1

    async def _reach(self, url: SplitResult, target: str, sockets: contextlib.ExitStack) -> socket.socket:
        way = ""
        try:
            # As for the agent's own calls: a server with an http address is on loopback.
            is_local = url.scheme == "http" and target in self._servers
            if is_local or not (proxy := proxy_for(url.geturl())):
                return await self._connect(*_host_and_port(url), sockets)
            way = f"the proxy {authority(proxy.host, proxy.port)}: "
            far = await self._connect(proxy.host, proxy.port, sockets)
            async with asyncio.timeout(self._limits.connect_seconds):
                await self._loop.sock_sendall(far, proxy.connect_request(target))
                answer = (await self._read_head(far)).partition("\r")[0].partition(" ")[2]
        except (OSError, UnicodeError, WireError) as error:
            cause = "it timed out" if isinstance(error, TimeoutError) else getattr(error, "strerror", None)
            raise _Refusal(502, f"{way}{cause or error}") from None
        if not answer.startswith("200"):
            raise _Refusal(403 if answer.startswith("403") else 502, f"{way}{answer[:100]}")
        return far

    async def _connect(self, host: str, port: int, sockets: contextlib.ExitStack) -> socket.socket:
        seconds, failure = self._limits.connect_seconds, OSError("it has no address")
        async with asyncio.timeout(seconds):
            found = await self._loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            for family, kind, protocol, _, address in found:
                try:
                    sock = sockets.enter_context(socket.socket(family, kind, protocol))
                    sock.setblocking(False)
                    # An address that drops packets must leave time for the next.
                    async with asyncio.timeout(seconds / min(len(found), 3)):
                        await self._loop.sock_connect(sock, address)
                    return sock
                except OSError as error:
                    failure = OSError(error.errno, os.strerror(error.errno)) if error.errno else error
        raise failure

    async def _carry(self, caller: socket.socket, far: socket.socket) -> None:
        """Until the far end has finished, which may answer a request that it has stopped reading."""
        async with asyncio.timeout(self._limits.idle_seconds) as idle:

            def note_traffic() -> None:
                if not idle.expired():
                    idle.reschedule(self._loop.time() + self._limits.idle_seconds)

            requests = asyncio.create_task(self._copy(caller, far, note_traffic))
            try:
                await self._copy(far, caller, note_traffic)
            finally:
                requests.cancel()
                await asyncio.wait([requests])

    async def _copy(self, source: socket.socket, sink: socket.socket, note: Callable[[], None]) -> None:
        """It holds one chunk at most, so a slow reader slows the writer."""
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A worker that is switched off closes nothing.
            sink.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
            while chunk := await self._loop.sock_recv(source, _CHUNK_BYTES):
                await self._loop.sock_sendall(sink, chunk)
                note()
                # Neither call gives way while it can go on.
                await asyncio.sleep(0)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    async def _read_head(self, sock: socket.socket) -> str:
        """Nothing follows it unasked, from a pilot or from a proxy."""
        head = b""
        while b"\r\n\r\n" not in head and len(head) < _HEAD_BYTES:
            if not (chunk := await self._loop.sock_recv(sock, _HEAD_BYTES - len(head))):
                raise ConnectionError("it closed the connection")
            head += chunk
        return head.decode("latin-1")

    async def _reply(self, caller: socket.socket, status: int, reason: str, header: str) -> None:
        reason = re.sub(r"[^ -~]", "?", reason)
        await self._loop.sock_sendall(caller, f"HTTP/1.1 {status} {reason}\r\n{header}\r\n\r\n".encode())

    def _warn(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < self._warned.maxsize:
            self._warned[text] = True
            log.warning("%s", text)


def kept_access(ce: CeSettings, state: Path) -> RelayAccess | None:
    """What an agent that runs in this state folder tells the CE's pilots. Raises BadInput."""
    kept, (host, port) = KeptRelay.load(state), ce.relay_address
    port = port or next(iter(kept.ports.get(host, ())), 0)
    return _access(relay_ports.address_of(host), port, kept.secret) if port else None


def _access(address: str, port: int, secret: str) -> RelayAccess:
    return {"hosts": [address] if address else relay_ports.own_addresses(), "port": port, "secret": secret}


def _host_and_port(url: SplitResult) -> tuple[str, int]:
    return url.hostname or "", url.port or (443 if url.scheme == "https" else 80)


def _close(sock: socket.socket, _: object) -> None:
    sock.close()


def _fit_descriptors(limits: Limits) -> Limits:
    """Raises the process's limit as far as it may, and leaves the agent what it needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    spare = limits.strangers + _AGENTS_OWN_DESCRIPTORS
    allowed = max(soft, min(hard, 2 * limits.tunnels + spare))
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return limits._replace(tunnels=min(limits.tunnels, max(16, (allowed - spare) // 2)))
