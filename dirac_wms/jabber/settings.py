"""The `jabber` settings of servers and agents. docs/operators/jabber.md explains each."""

import ipaddress
import ssl
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import msgspec

from dirac_wms.core.addresses import jabber_address
from dirac_wms.core.errors import BadInput
from dirac_wms.core.identity import check_name

_PASSWORD_BYTES = 1024


class Account(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    address: str
    password_file: str  # and no `password`, which `--set` would put in a command line
    host: str = ""
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 5222
    ca_file: str = ""

    def __post_init__(self) -> None:
        self.address = jabber_address(self.address)

    @property
    def verifies_tls(self) -> bool:
        try:
            is_loopback = ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            is_loopback = self.host == "localhost"
        return bool(self.ca_file) or not is_loopback

    def check(self) -> None:
        """Refuses at the start what would otherwise only keep the link down."""
        if not find_spec("slixmpp"):
            raise BadInput("the `jabber` settings need slixmpp: pip install 'dirac-wms[jabber]'")
        self.password()
        self.tls()

    def password(self) -> str:
        try:
            with Path(self.password_file).expanduser().open("rb") as file:
                lines = file.read(_PASSWORD_BYTES).decode("utf-8-sig").strip("\r\n").splitlines()
        except (OSError, ValueError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise BadInput(f"jabber.password_file {self.password_file} can't be read: {why}") from None
        if len(lines) != 1:
            raise BadInput(f"jabber.password_file {self.password_file} must hold one line, the password")
        return lines[0]

    def tls(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(
                cafile=Path(self.ca_file).expanduser() if self.ca_file else None
            )
        except OSError as error:
            raise BadInput(f"jabber.ca_file {self.ca_file} can't be read: {error.strerror}") from None
        if not self.verifies_tls:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


class ServerAccount(Account, kw_only=True):
    agents: dict[str, tuple[str, ...]] = {}  # each address with the sites that it may stand for
    users: dict[str, str] = {}  # each address with its owner
    notify_domains: tuple[str, ...] = ()
    notices_per_hour: Annotated[int, msgspec.Meta(ge=0, le=100_000)] = 60

    def __post_init__(self) -> None:
        super().__post_init__()
        self.agents = {jabber_address(address): sites for address, sites in self.agents.items()}
        try:
            self.users = {
                jabber_address(a): check_name("the owner", owner) for a, owner in self.users.items()
            }
        except BadInput as error:
            raise ValueError(error.message) from None
        self.notify_domains = tuple(domain.lower() for domain in self.notify_domains)
        if self.address in self.agents or self.address in self.users:
            raise ValueError(f"{self.address} is the servers' account, so no agent or user may have it")

    def may_notify(self, owner: str, address: str) -> bool:
        return self.users.get(address) == owner or address.partition("@")[2] in self.notify_domains


class AgentAccount(Account, kw_only=True):
    server: str  # the servers' address

    def __post_init__(self) -> None:
        super().__post_init__()
        self.server = jabber_address(self.server)
        if self.server == self.address:
            raise ValueError("an agent needs an account of its own, and not the servers'")
