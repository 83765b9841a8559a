"""Calls an HTCondor-CE with the token as it is now, and says why a call failed."""

import json
import os
import re
import ssl
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jwt

from dirac_wms.agents.batch import delivery, grid_security
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.batch.runner import Runner
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.bearer_token import discover_token, places_searched
from dirac_wms.core.errors import BadInput

NO_TOKEN = "no usable token for the CE: "

_WORKER = str(Path(__file__).with_name("worker.py"))
_SETTINGS = {
    # Otherwise a refused token leads to an anonymous session, and a pilot's own token travels in the clear.
    "SEC_CLIENT_AUTHENTICATION": "REQUIRED",
    "SEC_CLIENT_ENCRYPTION": "REQUIRED",
    "SEC_CLIENT_INTEGRITY": "REQUIRED",
    # Only the CAs vouch for the CE, and not an answer that this account once gave at a prompt.
    "BOOTSTRAP_SSL_SERVER_TRUST_PROMPT_USER": "false",
    "SEC_KNOWN_HOSTS": os.devnull,
    "TOOL_DEBUG": "D_SECURITY",
}
# The bindings' errors name no cause. These lines of their log do.
_CAUSE = re.compile(
    r"(attempt to connect to .* failed.*|AUTHENTICATE:\d.*|err \d+:.*|SSL: .*(?:match|verif).*"
    r"|TOKEN: No token found.*|Received .DENIED.*|.*(?:[Uu]nknown host|rejected our).*)$",
    re.MULTILINE,
)
_STAMP = re.compile(r"^[\d/]+ [\d:.]+ ", re.MULTILINE)


class Client:
    """Thread-safe."""

    def __init__(self, settings: CeSettings, host: str, schedd: str, token_file: str, ca_folder: str) -> None:
        self._settings = settings
        self._host, self._schedd, self._ca_folder = host, schedd, ca_folder
        self._token_file = token_file and os.path.abspath(os.path.expanduser(token_file))
        self.runner = Runner(settings)

    def call(self, method: str, *arguments: object, cwd: str = "") -> Any:
        """Runs a method of the worker's `Schedd`. Raises Rejected if it did nothing, and else Uncertain."""
        try:
            token, kind = self._token()
        except (BadInput, Rejected) as error:
            raise Rejected(NO_TOKEN + error.message) from None
        prefix = "_CONDOR_"
        environment = self._settings.environment.items()
        sites = {
            name.upper()[len(prefix) :]: it for name, it in environment if name.upper().startswith(prefix)
        }
        request = {
            "host": self._host,
            "schedd": self._schedd,
            "token": token,
            "settings": {**sites, **_SETTINGS, **self._trust(), "SEC_CLIENT_AUTHENTICATION_METHODS": kind},
            "seconds": self._settings.command_timeout_seconds + 1,
            "method": method,
            "arguments": arguments,
        }
        words = [sys.executable, "-P", _WORKER]
        try:
            with tempfile.TemporaryDirectory(prefix="dirac-wms-condor-") as folder:
                stdin = json.dumps({**request, "folder": folder}).encode()
                result = self.runner.run(words, stdin=stdin, cwd=cwd)
            answer = json.loads(result.data)
        except Uncertain as error:
            said = error.message.removeprefix(os.path.basename(sys.executable))
            raise Uncertain(f"the call to {self._host}{said}") from None
        except OSError as error:
            raise Rejected(f"can't make a temporary folder: {error}") from None
        except ValueError:
            answer = {"error": f"the bindings crashed: {result.stderr[-300:]}", "uncertain": True}
        if "error" not in answer:
            return answer["value"]
        causes = dict.fromkeys(_CAUSE.findall(_STAMP.sub("", result.stderr)))
        said = " ".join("; ".join([answer["error"].strip().rstrip("."), *causes]).split())
        said = said.replace(token.rpartition(".")[2] or token, "...")[:700]
        failure: type[BatchError] = Uncertain if answer["uncertain"] else Rejected
        raise failure(f"{self._host}: {said}")

    def _token(self) -> tuple[str, str]:
        """With the method of authentication that takes it."""
        place = f"the token in {self._token_file}" if self._token_file else "the bearer token"
        token = delivery.read_secret(self._token_file) if self._token_file else discover_token()
        if not token and not self._token_file:
            raise Rejected(f"set options.token_file, or put one in {places_searched()}")
        try:
            header = jwt.get_unverified_header(token)
            ends = jwt.decode(token, options={"verify_signature": False}).get("exp")
        except (jwt.PyJWTError, ValueError):
            raise Rejected(f"{place} is neither a SciToken nor an IDTOKEN") from None
        # A CE answers an expired token just as it does a stranger's.
        if isinstance(ends, int | float) and 0 <= ends <= time.time():
            when = f"{datetime.fromtimestamp(ends, UTC):%Y-%m-%d %H:%M} UTC"
            raise Rejected(f"{place} expired at {when}; put a new one there")
        # A CE signs an IDTOKEN with a secret of its own, and an issuer a SciToken with a public key's pair.
        return token, "IDTOKENS" if str(header.get("alg")).startswith("HS") else "SCITOKENS"

    def _trust(self) -> dict[str, str]:
        # The bindings have their own OpenSSL, which doesn't know where this system keeps its CAs.
        system = "" if self._ca_folder else ssl.get_default_verify_paths().cafile or ""
        return {
            "AUTH_SSL_CLIENT_CADIR": grid_security.ca_path(self._ca_folder),
            "AUTH_SSL_CLIENT_CAFILE": system,
            "AUTH_SSL_CLIENT_USE_DEFAULT_CAS": "false",
        }
