"""A private server and agent on this machine, as `dirac-wms run` has."""

import os
import time
import weakref
from contextlib import ExitStack
from pathlib import Path

from dirac_wms.client.client import Client
from dirac_wms.client.local_process import private_server
from dirac_wms.client.records import Listener
from dirac_wms.core.errors import BadInput, Unavailable
from dirac_wms.core.limits import QUANTITY

# The private server never restarts, so there is no outage to wait out.
_PATIENCE_SECONDS = 2.0
_TOO_LARGE = ("cores", "memory", "disk", "gpus", "nodes")
_STOPPED = (
    "this local server has been stopped: use its jobs inside the `with` block, or keep them with `state`"
)


def local_server(
    *, slots: int | None = None, state: str | os.PathLike[str] | None = None, listener: Listener | None = None
) -> Client:
    """Starts a server and an agent with `slots` cores, by default all, and returns their client.

    Closing the client or leaving its `with` block stops them, and so does the end of this process, however
    it comes. Jobs and files are gone then, unless they are kept in the folder `state`.
    """
    if slots is not None and not (isinstance(slots, int) and 1 <= slots <= QUANTITY):
        raise BadInput(f"slots must be a positive number of cores, not {slots!r}")
    with ExitStack() as stack:
        try:
            login = stack.enter_context(private_server(None if state is None else Path(state), slots or 0))
        except OSError as error:
            raise BadInput(f"a local server can't start: {error}") from None
        client = _LocalClient.from_login(login, listener=listener, patience_seconds=_PATIENCE_SECONDS)
        stack.callback(client.session.close, _STOPPED)
        # Only a server that knows its site can tell that a job will never fit there.
        while not client.sites():
            time.sleep(0.02)
        client.adopt(stack.pop_all())
    return client


class _LocalClient(Client):
    def adopt(self, stack: ExitStack) -> None:
        self._stack = stack
        weakref.finalize(self, _stop, stack, os.getpid())

    def _admit(self, text: str, dialect: str) -> None:
        """No other site will ever come, so a job that is too large would wait for ever."""
        for cause in self.session.call("getWhy", jdl=text, dialect=dialect)["Causes"]:
            if cause["Kind"] in _TOO_LARGE:
                obstacles = "; ".join(obstacle["Reason"] for obstacle in cause["Sites"][0]["Obstacles"])
                raise BadInput(f"a job can't run on this local server: it {obstacles}")

    def close(self) -> None:
        self._stack.close()

    def __exit__(self, *exception: object) -> None:
        with self._stack:
            # The error may be another server's. If it is this one's, the log gives the cause.
            if isinstance(exception[1], Unavailable) and exception[1].message != _STOPPED:
                self.whoami()


def _stop(stack: ExitStack, owner: int) -> None:
    if os.getpid() == owner:
        stack.close()
