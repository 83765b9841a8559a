"""Starts the server, and stops it on TERM or INT. HUP reloads its certificates."""

import asyncio
import contextlib
import gc
import getpass
import logging
import os
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from twisted.internet import asyncioreactor
from twisted.logger import STDLibLogObserver, globalLogBeginner

from dirac_wms.core.errors import BadInput
from dirac_wms.core.identity import Role
from dirac_wms.core.settings import MAX_BYTES, parse_settings
from dirac_wms.server.hangup import Hangups
from dirac_wms.server.keys import credential_key
from dirac_wms.server.listener import Listener
from dirac_wms.server.listener import listen as open_port
from dirac_wms.server.outages import wait_out
from dirac_wms.server.private_paths import close_older_files, private_paths
from dirac_wms.server.saved_settings import restored_config, save_in_force
from dirac_wms.server.sharing import Insist, membership
from dirac_wms.server.state import claim_folder, turn_at, write_private
from dirac_wms.server.stores import open_store, opened_databases
from dirac_wms.server.tls import Certificates
from dirac_wms.services.auth.tokens import new_token, token_hash
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.servers.roles import Services
from dirac_wms.services.wms import Wms
from dirac_wms.storage.elements import open_elements
from dirac_wms.wire.endpoint import Endpoint

log = logging.getLogger(__name__)

DEFAULT_LISTEN = "127.0.0.1:8642"
_OWN_THREADS = 8


class _Parts(NamedTuple):
    wms: Wms
    listener: Listener
    plain: Listener | None
    certificates: Certificates
    endpoint: Endpoint


def serve(
    state: Path,
    listen: str = DEFAULT_LISTEN,
    database_url: str | None = None,
    config: Path | None = None,
    overrides: Sequence[str] = (),
    on_ready: Callable[[Endpoint], None] = lambda endpoint: None,
    on_settings: Callable[[ServerSettings], None] = lambda settings: None,
    waits_out_outages: bool = False,
) -> None:
    """Blocks the main thread. `on_ready` gets the operator's endpoint once the server listens."""
    hangups = Hangups()
    config = config or restored_config(state)
    overrides = [*overrides, f"database_url={database_url}"] if database_url else overrides
    settings = load_settings(config, overrides)
    on_settings(settings)
    if settings.jabber:
        settings.jabber.check()
    Services(settings.services)  # a wrong name is refused before anything is made
    state = state.absolute()
    # At a first start somebody is watching, and a database that doesn't answer is most likely a wrong URL.
    insist: Insist = partial(
        wait_out, is_wanted=lambda: waits_out_outages and (state / "operator.token").exists()
    )
    with contextlib.ExitStack() as stack:
        insist(lambda: stack.enter_context(claim_folder(state)))
        parts = insist(lambda: stack.enter_context(_opened(state, listen, config, settings, insist)))

        def announce() -> None:
            _publish(state, parts.endpoint)
            on_ready(parts.endpoint)
            hangups.lead_to(partial(parts.certificates.reload, partial(load_settings, config, overrides)))

        for duty in parts.wms.duties:
            stack.callback(duty.stop)
        _tune_process()
        _run(state, parts, announce)


@contextlib.contextmanager
def _opened(
    state: Path,
    listen: str,
    config: Path | None,
    settings: ServerSettings,
    insist: Insist,
) -> Iterator[_Parts]:
    """A failure closes the port again, so that callers turn to another server while this one waits."""
    with contextlib.ExitStack() as stack:
        listener = open_port(listen or DEFAULT_LISTEN)
        stack.callback(listener.socket.close)
        plain = open_port(settings.files_listen, "files_listen") if settings.files_listen else None
        if plain:
            stack.callback(plain.socket.close)
        files_url = _files_url(plain, settings)
        shared = settings.shared_path(state)
        with turn_at(shared):
            key = credential_key(shared, settings)
        certificates = Certificates(shared, [listener.host, "localhost", "127.0.0.1"], settings)
        database, archive = stack.enter_context(opened_databases(state, settings))
        elements = open_elements(settings.storage_elements, shared / "data")
        store = open_store(state, elements, settings)
        close_older_files(elements.values())
        wms = Wms(database, store, elements, settings, archive, key)
        wms.pilot_files.url = files_url
        wms.tokens.shared_folder = shared
        wms.tokens.own_paths = private_paths(state, config, settings, database.url, archive.url)
        url = listener.url(secure=_has_https_url(listener, settings))
        try:
            endpoint = Endpoint(
                settings.public_url or url,
                _operator_token(state, wms),
                _public_fingerprint(certificates, listener, settings),
            )
        except ValueError as error:
            raise BadInput(str(error)) from None
        wms.tokens.on_rotation = partial(_keep_rotated, state, endpoint)
        if wms.member:
            pin = endpoint.fingerprint
            stack.enter_context(membership(wms.member, state, url, settings, archive, key, pin, insist))
        save_in_force(state, settings)
        yield _Parts(wms, listener, plain, certificates, endpoint)


def load_settings(config: Path | None, overrides: Sequence[str]) -> ServerSettings:
    data = b""
    if config:
        try:
            with config.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise BadInput(f"{config} can't be read: {error.strerror}") from None
    return parse_settings(ServerSettings, data, str(config), overrides)


def _publish(state: Path, endpoint: Endpoint, is_repeat: bool = False) -> None:
    """A server that starts on a full disk serves all the same, and writes these once there is room."""
    try:
        write_private(state / "operator.login", f"{endpoint.login_string()}\n".encode())
        write_private(state / "url", f"{endpoint.url}\n".encode())
    except OSError as error:
        if not is_repeat:
            log.warning("operator.login and url can't be written in %s yet: %s", state, error.strerror)
        asyncio.get_event_loop().call_later(1, _publish, state, endpoint, True)


def _files_url(plain: Listener | None, settings: ServerSettings) -> str:
    if not settings.files_url:
        return plain.url(secure=False) if plain else ""
    try:
        return Endpoint(settings.files_url, "").url
    except ValueError:
        raise BadInput(
            f"files_url must look like http://HOST:PORT, not {settings.files_url[:200]!r}"
        ) from None


def _has_https_url(listener: Listener, settings: ServerSettings) -> bool:
    return bool(not listener.is_loopback or settings.tls or settings.tls_certificate)


def _public_fingerprint(certificates: Certificates, listener: Listener, settings: ServerSettings) -> str:
    """What login strings pin. It is empty where a CA vouches for the certificate that callers will see."""
    if settings.public_fingerprint:
        return "" if settings.public_fingerprint.lower() == "none" else settings.public_fingerprint
    if _has_https_url(listener, settings):
        return "" if certificates.has_authority else certificates.pin
    # Only a proxy can make an https address of an http one.
    return "" if settings.public_url.startswith("https:") else certificates.pin


def _operator_token(state: Path, wms: Wms) -> str:
    """The file comes first, so that a crash can't leave a token that nobody has."""
    path = state / "operator.token"
    token = path.read_text().strip() if path.exists() else ""
    # It was rotated at another server, or after the backup that this folder came from.
    if not token or any("rotated" in each.details for each in wms.tokens.refusals([token]).values()):
        write_private(path, f"{(token := new_token())}\n".encode())
    try:
        owner = getpass.getuser()
    except (KeyError, OSError):
        owner = f"uid{os.getuid()}"
    wms.tokens.register(token, owner, Role.OPERATOR, "users", readmit=True)
    return token


def _keep_rotated(state: Path, endpoint: Endpoint, old_sha256: str, secret: str) -> None:
    if old_sha256 != token_hash(endpoint.token):
        return
    for each in (endpoint, *endpoint.servers):
        each.token = secret
    try:
        write_private(state / "operator.token", f"{secret}\n".encode())
        write_private(state / "operator.login", f"{endpoint.login_string()}\n".encode())
    except OSError as error:
        log.warning("the rotated token can't be written in %s: %s", state, error.strerror)


def _tune_process() -> None:
    # Every held call takes a descriptor.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # A request gives up the interpreter at every query, and would wait 5 ms each time behind a busy duty.
    sys.setswitchinterval(0.0005)
    gc.freeze()
    gc.set_threshold(20_000)
    logging.getLogger("twisted").setLevel(logging.WARNING)


def _run(state: Path, parts: _Parts, announce: Callable[[], None]) -> None:
    wms, listener, plain, certificates, endpoint = parts
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    asyncioreactor.install(loop)
    observer: Any = STDLibLogObserver()
    globalLogBeginner.beginLoggingTo([observer], discardBuffer=True, redirectStandardIO=False)
    # These come after the reactor is chosen, or one of them would install the default one.
    from twisted.internet import reactor as installed

    from dirac_wms.api.http.connections import Connections, HttpFactory
    from dirac_wms.api.http.request import Exchange
    from dirac_wms.api.http.threads import RequestThreads
    from dirac_wms.api.http.tls_channel import TlsChannel
    from dirac_wms.api.operations.table import Address
    from dirac_wms.api.routes import Routes

    reactor: Any = installed
    loop.set_default_executor(RequestThreads(_OWN_THREADS, "server"))
    connections = Connections(wms.settings.overload, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    routes = Routes(wms, connections)
    routes.address = Address(endpoint.url, endpoint.fingerprint)
    wms.notifier.subscribe(lambda notification: loop.call_soon_threadsafe(routes.hear, notification))

    def republish() -> None:
        pin = _public_fingerprint(certificates, listener, wms.settings)
        routes.address = Address(endpoint.url, pin)
        for each in (endpoint, *endpoint.servers):
            each.fingerprint = pin
        _publish(state, endpoint)
        save_in_force(state, msgspec.structs.replace(wms.settings, **certificates.files))

    certificates.on_reload = lambda: loop.call_soon_threadsafe(republish)
    allows_plain = listener.is_loopback and not wms.settings.tls
    factory = HttpFactory(
        connections,
        lambda channel: Exchange(channel, routes.handle),
        partial(TlsChannel, certificates=certificates, allows_plain=allows_plain),
    )
    reactor.adoptStreamPort(listener.socket.fileno(), listener.socket.family, factory)
    if plain:
        files = HttpFactory(connections, lambda channel: Exchange(channel, routes.handle_plain))
        reactor.adoptStreamPort(plain.socket.fileno(), plain.socket.family, files)
    connections.watch(loop)
    tasks = {loop.create_task(routes.hub.run()), loop.create_task(routes.hub.keep_time())}
    if wms.settings.jabber:
        from dirac_wms.server.jabber import Bridge

        tasks.add(loop.create_task(Bridge(wms, wms.settings.jabber, loop).run()))
    for duty in wms.duties:
        duty.start()
    reactor.callWhenRunning(announce)
    reactor.run()
    wms.stop_work()
    tasks |= asyncio.all_tasks(loop)
    for task in tasks:
        task.cancel()
    loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
    loop.run_until_complete(loop.shutdown_default_executor())
    routes.admission.close()
    log.info("stopped")
