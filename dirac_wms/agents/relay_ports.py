"""Where the relay listens. Its secret and its ports are kept, since pilots outlive the agent."""

import errno
import ipaddress
import os
import secrets
import socket
from pathlib import Path

import ifaddr
import msgspec

from dirac_wms.core.errors import BadInput
from dirac_wms.wire.relay import authority

_FILE = "relay.json"
_BACKLOG = 1024
# Linux gives none of these to an outgoing connection, which could take the port during a restart.
_PORTS = range(20000, 32768)
_TRIES = 100


class KeptRelay(msgspec.Struct):
    secret: str = msgspec.field(default_factory=lambda: secrets.token_hex(32))
    # By the setting's host, those that the agent has chosen. Pilots may know any of them.
    ports: dict[str, list[int]] = {}

    @classmethod
    def load(cls, state: Path) -> "KeptRelay":
        """A new one if there is none. Raises BadInput."""
        try:
            return msgspec.json.decode((state / _FILE).read_bytes(), type=cls)
        except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
            return cls()
        except OSError as error:
            raise BadInput(f"can't read {state / _FILE}: {error.strerror}") from None

    def save(self, state: Path) -> None:
        if self == self.load(state):
            return
        part = state / f"{_FILE}.part"
        try:
            with open(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(msgspec.json.encode(self))
                file.flush()
                os.fsync(file.fileno())
            os.replace(part, state / _FILE)
        except OSError as error:
            raise BadInput(f"can't write {state / _FILE}: {error.strerror}") from None


def address_of(host: str) -> str:
    """The one to bind, which is empty for all. Raises BadInput unless it is this machine's."""
    if not host:
        return ""
    try:
        found = [str(each[4][0]) for each in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise BadInput(f"`relay` names {host}, which can't be resolved: {cause}") from None
    own = [each for each in found if _can_bind(each)]
    # Many machines give their own name a loopback address.
    if host not in ("localhost", *found):
        own = [each for each in own if not ipaddress.ip_address(each).is_loopback]
    if not own:
        raise BadInput(
            f"`relay` names {host}, at which workers can't reach this machine: "
            f"use `true`, or one of {', '.join(own_addresses())}"
        )
    return min(own, key=lambda each: ":" in each)


def own_addresses() -> list[str]:
    """Those at which a worker might reach this machine, with private IPv4 ones first."""
    texts = (each.ip if each.is_IPv4 else each.ip[0] for card in ifaddr.get_adapters() for each in card.ips)
    found = [ipaddress.ip_address(str(text)) for text in dict.fromkeys(texts)]
    usable = [each for each in found if not each.is_loopback and not each.is_link_local]
    usable.sort(key=lambda each: (each.version, not each.is_private))
    return [str(each) for each in usable] or ["127.0.0.1"]


def listen(address: str, port: int) -> socket.socket | None:
    """None if another program has the port. Raises BadInput for any other fault."""
    has_both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_both or ":" in address else socket.AF_INET
    try:
        sock = socket.create_server((address, port), family=family, backlog=_BACKLOG, dualstack_ipv6=has_both)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return None
        cause = os.strerror(error.errno or 0)
        raise BadInput(f"the relay can't listen at {authority(address or '*', port)}: {cause}") from None
    sock.setblocking(False)
    return sock


def listen_at_a_new_port(address: str) -> socket.socket:
    for _ in range(_TRIES):
        if sock := listen(address, secrets.choice(_PORTS)):
            return sock
    raise BadInput("the relay finds no free port: give one, as in `relay: HOST:PORT`")


def _can_bind(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as sock:
            sock.bind((address, 0))
    except OSError:
        return False
    # Those two can be bound, but not dialled.
    return not (found := ipaddress.ip_address(address)).is_unspecified and not found.is_multicast
