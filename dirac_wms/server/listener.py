"""Opens the server's port."""

import ipaddress
import re
import socket
from dataclasses import dataclass

from dirac_wms.core.errors import BadInput

_BACKLOG = 4096


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    host: str  # the name by which others reach it
    port: int
    is_loopback: bool

    def url(self, secure: bool) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if secure else 'http'}://{host}:{self.port}"


def listen(address: str, setting: str = "--listen") -> Listener:
    """`address` is HOST:PORT. With no host it is loopback, and port 0 picks a free one."""
    match = re.fullmatch(r"(?:\[?([^\[\]]*)\]?:)?([0-9]{1,5})", address.strip())
    if not match or int(match[2]) > 65535:
        raise BadInput(f"{setting} {address}: expected HOST:PORT, such as 127.0.0.1:8642")
    host = match[1] or "127.0.0.1"
    try:
        found = socket.getaddrinfo(host, int(match[2]), type=socket.SOCK_STREAM)
        family, *_, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        opened = socket.create_server(target, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise BadInput(f"can't listen on {address}: {getattr(error, 'strerror', error)}") from None
    opened.setblocking(False)
    bound, port = ipaddress.ip_address(opened.getsockname()[0]), opened.getsockname()[1]
    if bound.is_unspecified:
        host = socket.getfqdn()
    return Listener(opened, str(bound) if bound.is_loopback else host, port, bound.is_loopback)
