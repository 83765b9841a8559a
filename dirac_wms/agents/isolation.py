"""How a CE keeps users apart."""

from typing import Any, Literal

import msgspec


class IsolationSettings(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    method: Literal["none", "sudo", "bubblewrap"] = "none"
    required: bool = False

    def advertised(self) -> dict[str, object]:
        """What the server is told, beside the CE's shape."""
        return {"isolation": self.method, "require_isolation": self.required}

    def for_pilot(self) -> dict[str, Any]:
        return {"method": self.method}
