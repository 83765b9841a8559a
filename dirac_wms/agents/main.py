"""The agent, for the command line and for programs that embed one."""

import contextlib
import errno
import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from dirac_wms.agents.agent import Agent
from dirac_wms.agents.batch.registry import system_class
from dirac_wms.agents.login import Login
from dirac_wms.agents.settings import BATCH_SETTINGS, AgentSettings, CeSettings
from dirac_wms.agents.state import AgentState
from dirac_wms.agents.zipapp import build_zipapp
from dirac_wms.core.errors import BadInput
from dirac_wms.core.identity import check_name
from dirac_wms.core.limits import QUANTITY
from dirac_wms.core.settings import MAX_BYTES, parse_settings
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.privacy import make_private_folder

log = logging.getLogger(__name__)


def load_settings(
    config: Path | None,
    overrides: Sequence[str],
    site: str | None,
    ce: str | None,
    slots: int | None,
    trusted: Sequence[str] = (),
) -> AgentSettings:
    """The file, then the overrides, then the flags. `ce` and `slots` are for settings with one CE."""
    flags = [] if site is None else [f"site={site}"]
    if ce is not None:
        flags.append(f"ces.0.type={ce}")
    if slots is not None:
        if not 1 <= slots <= QUANTITY:
            raise BadInput(f"--slots must be a positive number of cores, not {slots}")
        flags.append(f"ces.0.slots={slots}")
    settings = parse_settings(AgentSettings, _read(config), str(config or ""), [*overrides, *flags])
    if len(settings.ces) > 1 and (ce is not None or slots is not None):
        raise BadInput("--ce and --slots are for one CE, and there are several: use --set ces.N.NAME=VALUE")
    if not settings.ces:
        raise BadInput("the settings list no CE under `ces`")
    if config and settings.pilot_files:
        settings.pilot_files = str(config.parent / os.path.expanduser(settings.pilot_files))
    if settings.jabber:
        settings.jabber.check()
    _check_name("site", settings.site)
    for each in settings.ces:
        _check_type(each)
        _check_name("CE", each.name)
        each.isolation.trust(check_name("--trust", owner) for owner in trusted)
    if trusted and all(each.isolation.trusts_nobody for each in settings.ces):
        raise BadInput(
            "--trust has no use: with `isolation.required` or the method sudo, every job is confined"
        )
    settings.keep_private([*settings.private_paths(), *filter(None, [config])])
    name, count = Counter(each.name for each in settings.ces).most_common(1)[0]
    if count > 1:
        raise BadInput(f"{count} CEs are called {name!r}: give each its own `name`")
    return settings


def run_agent(
    endpoint: Endpoint,
    settings: AgentSettings,
    state: Path,
    stop: threading.Event,
    find_login: Callable[[], Endpoint] | None = None,
) -> None:
    """Blocks until `stop` is set, through any outage of the server, and ends its local pilots on the way out.

    It works in any thread. Wrong settings and a state folder that is in use raise a WmsError, and a server
    that refuses the agent, or can't be trusted, raises a WireError. `find_login` is asked every second for
    a token that replaces the one in `endpoint`.
    """
    with contextlib.closing(AgentState(state)) as ledger, contextlib.ExitStack() as stack:
        # Other accounts must reach a spool or a scratch folder that the site has put inside it.
        inside = (Path(path).resolve().is_relative_to(ledger.folder) for path in settings.private_paths())
        make_private_folder(ledger.folder, keeps_way_through=any(inside))
        if not (zipapp := _write_pilot(ledger.folder, stop)):
            return
        login = Login(endpoint, settings.site, ledger, find_login)
        agent = Agent(login, settings, ledger, zipapp)
        if settings.jabber:
            from dirac_wms.agents.jabber import present

            stack.enter_context(present(settings.jabber, settings.site, agent.ask_again))
        finished = threading.Event()

        def follow_stop() -> None:
            # The time-out only lets this thread go when the agent has ended by itself.
            while not finished.is_set():
                if stop.wait(1):
                    agent.stop()
                    return

        def follow_login() -> None:
            while find_login and not finished.wait(1):
                login.follow()

        threading.Thread(target=follow_stop, name="agent-stop", daemon=True).start()
        threading.Thread(target=follow_login, name="agent-login", daemon=True).start()
        try:
            agent.run()
        finally:
            finished.set()


def _write_pilot(folder: Path, stop: threading.Event) -> Path | None:
    """Waits out a full disk or quota, as a running agent does. None if it is stopped meanwhile."""
    warned = False
    while True:
        try:
            return build_zipapp(folder)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise BadInput(f"can't write the pilot into {folder}: {error.strerror}") from None
            if not warned:
                log.warning("Waiting for room to write the pilot into %s: %s", folder, error.strerror)
                warned = True
        if stop.wait(1):
            return None


def _read(config: Path | None) -> bytes:
    if config is None:
        return b""
    try:
        with config.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"can't read {config}: {error.strerror}") from None


def _check_type(ce: CeSettings) -> None:
    if ce.type != "local":
        system_class(ce.type)
        return
    defaults = CeSettings()
    for name in BATCH_SETTINGS:
        if getattr(ce, name) != getattr(defaults, name):
            raise BadInput(f"CE {ce.name}: `{name}` is for batch systems, and this CE's `type` is local")


def _check_name(what: str, name: str) -> None:
    if not name.strip() or not name.isprintable() or "/" in name:
        raise BadInput(f"a {what} can't be called {name!r}: a name is printable text with no `/`")
