"""The commands that run a server or an agent until it is told to stop."""

import argparse
import json
import logging
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.logs import start_logging
from dirac_wms.cli.display.text import note
from dirac_wms.cli.exit_codes import OK
from dirac_wms.cli.values import count
from dirac_wms.client.credentials import find_endpoint, login_path
from dirac_wms.wire.endpoint import Endpoint

if TYPE_CHECKING:
    from dirac_wms.agents.settings import AgentSettings

_SECRET_FILES = ("BEARER_TOKEN_FILE", "X509_USER_PROXY", "X509_USER_KEY")


def serve(line: CommandLine) -> int:
    line.explain(
        "The first start writes the operator's token to DIR/operator.token, and a string\n"
        "for `login` to DIR/operator.login. Once it listens it writes DIR/url. Off loopback\n"
        "it speaks only TLS, with a certificate of its own. TERM or Ctrl-C stops it, and HUP\n"
        "reloads its certificates.",
        examples=[
            "dirac-wms serve --state state",
            "dirac-wms serve --state state --listen 0.0.0.0:8642 --config server.yaml",
            "dirac-wms serve --state state --db mysql+pymysql://wms@db.example.org/wms",
        ],
    )
    line.add_argument(
        "--state", required=True, type=Path, metavar="DIR", help="for the database, sandboxes and keys"
    )
    line.add_argument(
        "--listen",
        default="127.0.0.1:8642",
        metavar="HOST:PORT",
        help="default: %(default)s; port 0 picks a free one",
    )
    line.add_argument("--db", metavar="URL", help="a MySQL or MariaDB database (default: SQLite in DIR)")
    line.add_argument(
        "--services",
        metavar="NAMES",
        help="with commas, some of receiver, matchmaker, monitoring, optimizer, splitter, "
        "replica-manager and archiver (default: all)",
    )
    line.add_settings()
    args = line.parse()
    if args.services:
        args.set.append(f"services={json.dumps([args.services])}")
    from dirac_wms import server
    from dirac_wms.services.common.settings import ServerSettings

    say: Callable[[str], None] = note

    def choose_log(settings: ServerSettings) -> None:
        nonlocal say
        start_logging(settings.log_format)
        if settings.log_format == "json":
            say = logging.getLogger(__name__).info

    def announce(endpoint: Endpoint) -> None:
        say(f"Serving at {endpoint.url}. To use it: dirac-wms login < {args.state / 'operator.login'}")

    server.serve(
        args.state, args.listen, args.db, args.config, args.set, announce, choose_log, waits_out_outages=True
    )
    return OK


def agent(line: CommandLine) -> int:
    line.explain(
        "It asks the server what work fits its Computing Elements (CEs), and starts pilots\n"
        "on them. The flags alone are enough for one CE. It needs an agent's or an\n"
        "operator's token. Jobs are confined, except for that operator's own. TERM or\n"
        "Ctrl-C stops it.",
        examples=["dirac-wms agent --site north --slots 8", "dirac-wms agent --config agent.yaml"],
    )
    line.add_argument("--site", metavar="NAME", help="the site's name (default: this machine's)")
    line.add_argument("--ce", metavar="TYPE", help="the kind of CE (default: local, which is this machine)")
    line.add_argument("--slots", type=count, metavar="N", help="how many cores to use (default: all)")
    line.add_argument(
        "--state",
        type=Path,
        metavar="DIR",
        help="for pilots' records and logs (default: ~/.local/state/dirac-wms/agent-SITE)",
    )
    add_trust(line)
    line.add_settings()
    args = line.parse()
    from dirac_wms.agents.login import wipe_token_from_environment
    from dirac_wms.agents.main import run_agent

    settings = agent_settings(args)
    endpoint = find_endpoint()
    find_login = None if wipe_token_from_environment() else find_endpoint
    start_logging(settings.log_format)
    stop = threading.Event()
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    for number in (signal.SIGTERM, signal.SIGINT, *(() if under_nohup else (signal.SIGHUP,))):
        # The handler may interrupt this thread while it holds the event's lock, so another one sets it.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    run_agent(endpoint, settings, args.state or state_home() / f"agent-{settings.site}", stop, find_login)
    return OK


def add_trust(line: CommandLine) -> None:
    line.add_argument(
        "--trust",
        action="append",
        default=[],
        metavar="OWNER",
        help="run this owner's jobs unconfined, with all of this account's rights; '*' is everybody",
    )


def agent_settings(args: argparse.Namespace) -> "AgentSettings":
    from dirac_wms.agents.main import load_settings

    settings = load_settings(args.config, args.set, args.site, args.ce, args.slots, args.trust)
    settings.keep_private(private_files())
    return settings


def private_files() -> list[str]:
    """This account's logins and credentials, and its agents' state."""
    named = filter(None, map(os.environ.get, _SECRET_FILES))
    return [str(state_home()), os.path.dirname(login_path()), *map(os.path.abspath, named)]


def state_home() -> Path:
    folder = os.environ.get("XDG_STATE_HOME", "")
    return Path(folder if os.path.isabs(folder) else os.path.expanduser("~/.local/state"), "dirac-wms")
