"""The child process that `client.local_process` starts: a private server and a local agent.

They stop when standard input closes or has anything to read, or when the parent has gone.

Its arguments are the state folder, the number of slots, and `keep` or `remove` for that folder.
It writes one line of JSON, with either a `login` or an `error`.
"""

import contextlib
import fcntl
import json
import logging
import os
import select
import shutil
import signal
import sys
import threading
from pathlib import Path

from dirac_wms.agents.main import load_settings, run_agent
from dirac_wms.cli.display.logs import start_logging
from dirac_wms.core.errors import WmsError
from dirac_wms.server import serve
from dirac_wms.wire.endpoint import Endpoint

_SITE = "local"
# With every process on one machine, a lease is only ever waited out after all of them were killed.
_SETTINGS = ("ignore_placement=true", "lease_seconds=30")

log = logging.getLogger("dirac_wms.run")


class _Services:
    def __init__(self, state: Path, slots: int) -> None:
        self._state = state
        self._slots = slots
        self._stop = threading.Event()
        self._agent: threading.Thread | None = None
        self._parent = os.getppid()
        self.abandoned = False

    def run(self) -> None:
        with (self._state / "services.lock").open("ab") as lock:
            # The child of a `run` that was killed a moment ago may still be cleaning up.
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                serve(self._state, "127.0.0.1:0", None, None, _SETTINGS, self._on_ready)
            finally:
                self._stop.set()
                if self._agent:
                    self._agent.join()

    def _on_ready(self, endpoint: Endpoint) -> None:
        self._agent = threading.Thread(target=self._run_agent, args=(endpoint,), name="agent")
        self._agent.start()
        threading.Thread(target=self._watch_parent, name="parent", daemon=True).start()
        _tell(login=endpoint.login_string())

    def _watch_parent(self) -> None:
        # A process that the parent has forked can hold the pipe open after the parent's death.
        while not select.select([0], [], [], 1)[0] and os.getppid() == self._parent:
            pass
        self.abandoned = True
        self._stop.set()

    def _run_agent(self, endpoint: Endpoint) -> None:
        """The server stops after the agent, so that pilots can hand their jobs back."""
        try:
            settings = load_settings(None, (), _SITE, "local", self._slots or None)
            run_agent(endpoint, settings, self._state / "agent", self._stop)
        except Exception:
            log.exception("the agent failed")
        finally:
            os.kill(os.getpid(), signal.SIGTERM)


def _tell(**greeting: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, json.dumps(greeting).encode() + b"\n")


def _main(state: str, slots: str, afterwards: str) -> None:
    start_logging()
    services = _Services(Path(state), int(slots))
    try:
        services.run()
    except WmsError as error:
        _tell(error=error.message)
    finally:
        # A parent that is still there reads the log first, and then removes the folder itself.
        if afterwards == "remove" and services.abandoned:
            shutil.rmtree(state, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
