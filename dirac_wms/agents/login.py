"""The token that an agent works with, which never has more than an agent's rights."""

import hmac
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dirac_wms.agents.direct.state import pilot_logins
from dirac_wms.agents.state import AgentState
from dirac_wms.core.errors import WmsError
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Refused, Unreachable, WireError
from dirac_wms.wire.transport import Connection

log = logging.getLogger(__name__)

_CALL_SECONDS = 15.0
_WARNING_SECONDS = 6 * 3600
_SAVING_SECONDS = 3.0
_KEY_FILE = "agent.id"
_TOKEN_VARIABLE = "DIRAC_WMS_TOKEN"


class Login:
    """`endpoint` is for all of the agent's calls, once `begin` has returned. Its token can change in place.

    `find` gives the login that the account has now. It is asked again and again, so that a token can be
    replaced while the agent and its pilots run.
    """

    def __init__(
        self, given: Endpoint, site: str, ledger: AgentState, find: Callable[[], Endpoint] | None
    ) -> None:
        self.endpoint = Endpoint(given.url, "", given.fingerprint)
        self.person = ""  # whose own login started the agent
        self.private_paths: list[str] = []  # the server's
        self._site = site
        self._ledger = ledger
        self._find = find
        self._key = ""
        self._secret = ""
        self._seen = _derived(given.token, "seen")
        self._has_switched = False
        self._warn_at = 0.0
        self._lock = threading.Lock()
        self._first_call: Connection | None = Connection(given, _CALL_SECONDS)

    @property
    def has_begun(self) -> bool:
        return self._first_call is None

    def begin(self) -> None:
        """Raises WireError or OSError, and may then be called again. Afterwards the given token is let go."""
        if self._first_call:
            self._key = self._key or _key(self._ledger.folder / _KEY_FILE)
            with self._first_call as connection:
                self.person = self._present(connection)
            self.endpoint.carry_on_from(connection.endpoint)
            self._first_call = None

    def abort(self) -> None:
        """From any thread, when the agent stops."""
        if connection := self._first_call:
            connection.abort()

    def note_warning(self, text: str) -> None:
        """What the server says of the token's end, which goes to the log now and then."""
        if not text:
            self._warn_at = 0.0
        elif time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _WARNING_SECONDS
            log.warning("The agent will stop unless this is seen to: %s", text)

    def has_replaced(self, token: str, refusal: Refused) -> bool:
        """Whether a call was refused for a token that is no longer the agent's."""
        if not token or refusal.status != 401:
            return False
        self.follow()
        # A rotation reaches the server a moment before it reaches the saved login.
        if self.endpoint.token == token and self._find and refusal.details.get("rotated"):
            time.sleep(_SAVING_SECONDS)
            self.follow()
        return self.endpoint.token != token

    def follow(self) -> None:
        """From any thread: takes up a new login for the same agent, if there is one."""
        with self._lock:
            try:
                if self._has_switched:
                    # A pilot may have been in the making, with the token before.
                    with Connection(self.endpoint, _CALL_SECONDS) as connection:
                        self._start_agent(connection, self.endpoint.token)
                    self._has_switched = False
                self._switch()
            except (WmsError, WireError, OSError) as error:
                log.debug("The saved login can't be followed just now: %s", error)

    def _switch(self) -> None:
        if not self._find or not self.has_begun:
            return
        if (seen := _derived((found := self._find()).token, "seen")) == self._seen:
            return
        try:
            if found.shares_a_server_with(self.endpoint.url):
                offered = Endpoint(self.endpoint.url, found.token, self.endpoint.fingerprint)
                with Connection(offered, _CALL_SECONDS) as connection:
                    if self._is_for_this_agent(connection.call("whoAmI", {})):
                        self._present(connection)
                        self._has_switched = True
                        log.info("The saved login has changed, and the agent and its pilots go on with it")
        except Unreachable:
            raise
        except Refused as refusal:
            log.warning("The saved login has changed, but the agent keeps its own: %s", refusal)
        self._seen = seen

    def _is_for_this_agent(self, me: Any) -> bool:
        """The account may log in as anybody, for its own commands."""
        if me["role"] == "agent":
            return self._site in me["sites"]
        return bool(me["role"] == "operator" and me["owner"] == self.person)

    def _present(self, connection: Connection) -> str:
        given = connection.endpoint
        # The same login gives the same secret at each start, so no file has to hold it.
        self._secret = self._secret or _derived(given.token, self._key)
        try:
            reply = self._start_agent(connection, given.token)
        except Refused as refusal:
            if refusal.code != "conflict":
                raise
            # The token with that secret was revoked.
            self._key = _key(self._ledger.folder / _KEY_FILE, anew=True)
            self._secret = _derived(given.token, self._key)
            reply = self._start_agent(connection, given.token)
        for each in (self.endpoint, *self.endpoint.servers):
            each.token = self._secret if reply["exchanged"] else given.token
        self.private_paths = reply.get("privatePaths", [])
        return str(reply["person"])

    def _start_agent(self, connection: Connection, token: str) -> dict[str, Any]:
        # To another server, the same id would mean some other pilot.
        known = [Endpoint(self.endpoint.url, each) for each in (token, self._secret)]
        pilots = [p for p in self._ledger.entries(tidy=False) if any(map(p.is_known_to, known))]
        direct = [each for each in pilot_logins(self._ledger.folder) if any(map(each.is_known_to, known))]
        params = {
            "site": self._site,
            "key": self._key,
            "secret": self._secret,
            "pilots": [pilot.record.id for pilot in pilots],
            "pilotTokens": [each.token for each in direct],
        }
        reply = connection.call("startAgent", params)
        if not isinstance(reply, dict) or not {"exchanged", "person"} <= reply.keys():
            raise WireError(f"{self.endpoint.url} doesn't answer as a dirac-wms server does")
        return reply


def wipe_token_from_environment() -> bool:
    """Also from /proc/PID/environ, which shows the process's own memory. Says whether there was one."""
    import ctypes  # `run` never needs it

    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    if address := getenv(_TOKEN_VARIABLE.encode()):
        ctypes.memset(address, 0, len(ctypes.string_at(address)))
    return bool(os.environ.pop(_TOKEN_VARIABLE, "").strip())


def _derived(token: str, purpose: str) -> str:
    return "wms_" + hmac.digest(token.encode(), f"agent {purpose}".encode(), "sha256").hex()[:48]


def _key(path: Path, anew: bool = False) -> str:
    """What names this agent to the server. It is no secret."""
    key = "" if anew or not path.exists() else path.read_text(errors="replace").strip()
    if len(key) != 32 or key.strip("0123456789abcdef"):
        key = secrets.token_hex(16)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            file.write(f"{key}\n")
    return key
