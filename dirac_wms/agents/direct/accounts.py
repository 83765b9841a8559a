"""Which Unix account runs each owner's jobs."""

import logging
import os
import shutil
from pathlib import Path

from dirac_wms.agents.isolation import read_map
from dirac_wms.agents.settings import CeSettings
from dirac_wms.pilot.common.confinement import SANDBOX_METHODS
from dirac_wms.wire.trust import is_trusted

log = logging.getLogger(__name__)


class Accounts:
    """The map is read once. A fault in it is a BadInput."""

    def __init__(self, settings: CeSettings) -> None:
        path, self._isolation = settings.account_map, settings.isolation
        self._map = read_map(Path(path).expanduser()) if path else None
        self.uses_sudo = self._map is not None and shutil.which("sudo") is not None
        if self._map is not None and not self.uses_sudo:
            log.warning(
                "%s: there is no sudo, so jobs are confined under the agent's account instead", settings.name
            )

    @property
    def owners(self) -> list[str] | None:
        """None is everyone."""
        return None if self._map is None else sorted(self._map)

    def advertised(self) -> dict[str, object]:
        """What the map changes in the CE's advertisement."""
        if (owners := self.owners) is None:
            return {}
        isolation = self._isolation
        # Trust is about the agent's account, so it means nothing for an owner who has another.
        trusted = [o for o in owners if not self.account_of(o) and is_trusted(o, isolation.trusted_owners)]
        told: dict[str, object] = {"owners": owners, "trusted_owners": trusted}
        if self.uses_sudo and isolation.method not in SANDBOX_METHODS:
            told["isolation"] = "sudo"
            if isolation.method == "none":
                told["owners"] = [owner for owner in owners if self.account_of(owner) or owner in trusted]
        return told

    def account_of(self, owner: str) -> str | None:
        """Empty for the agent's own, and None for an owner who is refused."""
        if self._map is None:
            return ""
        if (entry := self._map.get(owner)) is None:
            return None
        return entry.pw_name if self.uses_sudo and entry.pw_uid != os.geteuid() else ""
