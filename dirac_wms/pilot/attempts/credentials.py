"""An attempt's copy of its owner's delegated credentials."""

from __future__ import annotations

import logging
import threading

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.common.loop import Loop
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.pilot.staging.server_files import ServerFiles
from dirac_wms.wire.live import CredentialKind, Credentials

log = logging.getLogger(__name__)

_VARIABLES: dict[CredentialKind, str] = {"token": "BEARER_TOKEN_FILE", "proxy": "X509_USER_PROXY"}
_PATIENCE_SECONDS = 900.0
_RETRY_SECONDS = 10.0
_SHORTEST_SECRET = 12


class Delegated:
    def __init__(self, loop: Loop, workspace: Workspace) -> None:
        self.environment: dict[str, str] = {}
        self.secrets: set[str] = set()  # each line of all that it has been given
        self._loop = loop
        self._workspace = workspace
        self._latest: Credentials = {"version": "", "files": {}, "lack": ""}
        self._woken = threading.Event()
        self._writing = threading.Lock()
        self._closed = False

    @property
    def version(self) -> str:
        return self._latest["version"]

    def await_first(self, server_files: ServerFiles) -> None:
        """In a thread. Raises a Verdict if there are none."""
        with server_files.aborting(self._woken.set):
            self._woken.wait(_PATIENCE_SECONDS)
        server_files.check()
        if not self.version:
            raise Verdict("lost", f"The delegated credential did not arrive in {_PATIENCE_SECONDS:g} s")
        if not self._latest["files"]:
            raise Verdict("failed", self._latest["lack"])
        self._write()

    def receive(self, credentials: Credentials) -> None:
        known, self._latest = self.version, credentials
        words = (word for text in credentials["files"].values() for word in text.split())
        self.secrets.update(word for word in words if len(word) >= _SHORTEST_SECRET and word[-2:] != "--")
        if not known:
            self._woken.set()
        elif known != self.version:
            self._refresh()

    def close(self) -> None:
        self._closed = True
        if self._workspace.uid is None:
            # Its folder may pass to another attempt, so a write that has begun must end first.
            with self._writing:
                pass

    def _refresh(self) -> None:
        self._loop.in_background(self._write, lambda _: None, self._failed)

    def _failed(self, error: Exception) -> None:
        if not self._closed:
            log.warning("A delegated credential can't be renewed in %s: %s", self._workspace.temporary, error)
            self._loop.after(_RETRY_SECONDS, self._refresh)

    def _write(self) -> None:
        """One that was revoked becomes an empty file."""
        with self._writing:
            files = self._latest["files"]
            for kind, variable in _VARIABLES.items():
                if not self._closed and (kind in files or variable in self.environment):
                    path = self._workspace.place(f".dirac-wms-{kind}", files.get(kind, "").encode())
                    self.environment = {**self.environment, variable: path}
