"""The server's settings. docs/server.md explains each."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from dirac_wms.core import limits
from dirac_wms.jabber.settings import ServerAccount
from dirac_wms.services.issuers import IssuerSettings
from dirac_wms.services.overload import Limits
from dirac_wms.storage.element import ElementSettings

_YEAR = 366 * 24 * 3600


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
