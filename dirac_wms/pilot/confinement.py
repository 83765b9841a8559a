"""What a site has said of how payloads are to be kept apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Confinement(NamedTuple):
    method: str = "none"
    accounts: Mapping[str, str] = {}  # by owner
    bind: Sequence[str] = ()
    bind_writable: Sequence[str] = ()
    hide: Sequence[str] = ()
    audit_log: str = ""
    apptainer: str = "apptainer"  # empty: no containers here
    apptainer_options: Sequence[str] = ()
    cgroups: bool = True
