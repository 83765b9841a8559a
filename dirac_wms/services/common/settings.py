"""The server's settings. docs/reference/server.md explains each, or links to the page that does."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

import msgspec

from dirac_wms.core import limits
from dirac_wms.core.errors import BadInput
from dirac_wms.core.identity import check_name
from dirac_wms.jabber.settings import ServerAccount
from dirac_wms.storage.element import ElementSettings

Profile = Literal["oidc", "wlcg", "scitokens"]


_Threads = Annotated[int, msgspec.Meta(ge=1, le=1024)]
_Count = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
_Seconds = Annotated[float, msgspec.Meta(ge=0.1, le=24 * 3600)]


_YEAR = 366 * 24 * 3600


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


class Limits(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    user_threads: _Threads = 16
    pilot_threads: _Threads = 16
    storage_threads: _Threads = 64
    token_threads: _Threads = 2
    user_queue: _Count = 4000
    pilot_queue: _Count = 40_000
    connections: Annotated[int, msgspec.Meta(ge=16, le=10**9)] = 200_000
    body_mb: _Count = 256
    user_rate: Annotated[float, msgspec.Meta(ge=0.001, le=10**9)] = 5000
    user_burst: _Count = 20_000
    header_seconds: _Seconds = 30
    idle_seconds: _Seconds = 120
    stall_seconds: _Seconds = 120
    slowest_bytes_per_second: _Count = 500


class ServerSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    database_url: str = ""
    sandbox_folder: str = ""
    shared_folder: str = ""
    services: tuple[str, ...] = ()
    duty_lease_seconds: Annotated[float, msgspec.Meta(ge=0.5, le=3600)] = 4
    ignore_stopped_servers: bool = False
    public_url: str = ""
    public_fingerprint: str = ""
    tls: bool = False
    tls_certificate: str = ""
    tls_key: str = ""
    lease_seconds: Annotated[float, msgspec.Meta(ge=0.5, le=_YEAR)] = 300
    retry_backoff_seconds: Annotated[float, msgspec.Meta(ge=0, le=600)] = 2
    poll_seconds: Annotated[float, msgspec.Meta(ge=0.01, le=60)] = 1
    max_sandbox_mb: Annotated[int, msgspec.Meta(ge=1, le=1024 * 1024)] = limits.SANDBOX_BYTES // limits.MB
    overload: Limits = Limits()
    ignore_placement: bool = False
    storage_elements: tuple[ElementSettings, ...] = ()
    sandbox_element: str = ""
    max_file_gb: Annotated[float, msgspec.Meta(gt=0, le=1024 * 1024)] = 100
    max_transfers: Annotated[int, msgspec.Meta(ge=1, le=256)] = 4
    replicate_after_seconds: Annotated[float, msgspec.Meta(ge=0, le=_YEAR)] = 60
    merge_recipes: dict[str, str] = {}
    job_categories: dict[str, str] = {}
    campaign_failure_limit: Annotated[int, msgspec.Meta(ge=0, le=limits.SUBJOBS)] = 10
    limit_growth: Annotated[int, msgspec.Meta(ge=1, le=64)] = 4
    quarantine_failures: Annotated[int, msgspec.Meta(ge=0, le=1000)] = 5
    quarantine_seconds: Annotated[float, msgspec.Meta(gt=0, le=_YEAR)] = 600
    files_listen: str = ""
    files_url: str = ""
    credential_key_file: str = ""
    share_half_life_seconds: Annotated[float, msgspec.Meta(ge=1, le=_YEAR)] = 24 * 3600
    share_catch_up_seconds: Annotated[float, msgspec.Meta(ge=0.1, le=_YEAR)] = 2
    provenance_url: str = ""
    ignore_lost_archive: bool = False
    archive_after_seconds: Annotated[float, msgspec.Meta(ge=0, le=100 * _YEAR)] = 7 * 24 * 3600
    sandbox_retention_seconds: Annotated[float, msgspec.Meta(ge=0, le=100 * _YEAR)] = 30 * 24 * 3600
    sandbox_quota_mb: Annotated[int, msgspec.Meta(ge=0, le=2**40)] = 100 * 1024
    sandbox_quotas_mb: dict[str, Annotated[int, msgspec.Meta(ge=0, le=2**40)]] = {}
    log_format: Literal["text", "json"] = "text"
    portal_session_seconds: Annotated[float, msgspec.Meta(ge=1, le=_YEAR)] = 12 * 3600
    issuers: tuple[IssuerSettings, ...] = ()
    jabber: ServerAccount | None = None

    def __post_init__(self) -> None:
        for name, text in self.job_categories.items():
            # Most commands that read the settings have no other use for the reader.
            from dirac_wms.jdl.overlay import read_piece

            read_piece(text, f"job_categories.{name}")

    def shared_path(self, state: Path) -> Path:
        return state / self.shared_folder

    def sandbox_path(self, state: Path) -> Path:
        return self.shared_path(state) / (self.sandbox_folder or "sandboxes")

    @property
    def max_sandbox_bytes(self) -> int:
        return self.max_sandbox_mb * limits.MB

    @property
    def max_file_bytes(self) -> int:
        return int(self.max_file_gb * 1024 * limits.MB)
