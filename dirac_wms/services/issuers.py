"""The settings of an issuer whose JWTs the server accepts. docs/sign-on.md explains each."""

import ipaddress
import re
from typing import Literal
from urllib.parse import urlsplit

import msgspec

from dirac_wms.core.errors import BadInput
from dirac_wms.core.identity import check_name

Profile = Literal["oidc", "wlcg", "scitokens"]


class IssuerSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    url: str
    profile: Profile = "oidc"
    audiences: tuple[str, ...]
    any_audience: bool = False
    owner_claim: str = "sub"
    owners: dict[str, str] = {}
    groups_claim: str = ""
    groups: dict[str, str] = {}
    default_group: str = ""
    ca_file: str = ""

    def __post_init__(self) -> None:
        # With no `@` in it, two issuers' owners differ. With no dot, none of them is an e-mail address.
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,32}", self.name):
            raise ValueError("an issuer's name is 1 to 32 letters, digits, `_` and `-`")
        if not is_safe_url(self.url, plain_on_loopback=True) or re.search("[?#]", self.url):
            raise ValueError(
                f"the url of {self.name} must look like https://HOST/PATH; http is only for loopback"
            )
        if not self.audiences or not all(self.audiences):
            raise ValueError(f"the issuer {self.name} needs `audiences`, such as this server's URL")
        if not self.groups and not self.default_group:
            raise ValueError(f"the issuer {self.name} needs `groups` or `default_group`, or it admits nobody")
        try:
            for owner in self.owners.values():
                check_name("the owner", owner)
            for group in self.local_groups:
                check_name("the group", group)
        except BadInput as error:
            raise ValueError(f"the issuer {self.name}: {error.message}") from None

    @property
    def local_groups(self) -> list[str]:
        return [*self.groups.values(), *filter(None, [self.default_group])]


def is_safe_url(url: str, plain_on_loopback: bool) -> bool:
    try:
        parts = urlsplit(url)
        host, _ = parts.hostname, parts.port
    except ValueError:
        return False
    if not host or "@" in parts.netloc or not re.fullmatch(r"[!-~]+", url):
        return False
    return parts.scheme == "https" or (parts.scheme == "http" and plain_on_loopback and is_loopback(host))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
