"""The relay through which the doctor's pilot calls."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

from dirac_wms.agents.doctor.findings import Fault
from dirac_wms.agents.relay import Relay, kept_access
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import WmsError
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import WireError
from dirac_wms.wire.relay import RelayAccess, RelayClient


@contextlib.contextmanager
def trial_relay(ce: CeSettings, server: Endpoint, state: Path) -> Iterator[RelayAccess | None]:
    """A live agent's, since a firewall may let only its port through. Otherwise one that keeps nothing."""
    if not ce.relay:
        yield None
        return
    try:
        access = kept_access(ce, state)
        own = None if access and _works(access, server) else Relay([ce], server, None)
    except WmsError as error:
        raise Fault(
            error.message,
            "Give `relay` an address of this machine and a free port. If an agent has that port, "
            "run the doctor with its --state and its login.",
        ) from None
    if not own:
        yield access
        return
    with contextlib.closing(own):
        yield own.access(ce)


def _works(access: RelayAccess, server: Endpoint) -> bool:
    def connect(host: str, port: int, seconds: float) -> socket.socket:
        return socket.create_connection((host, port), seconds)

    for each in server.servers:
        with contextlib.suppress(WireError), RelayClient(access).tunnel(each.host, each.port, connect):
            return True
    return False
