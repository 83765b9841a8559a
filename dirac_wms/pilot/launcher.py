"""Starts payloads in the way that the site and the job ask for."""

from __future__ import annotations

from dirac_wms.pilot.config import PilotConfig
from dirac_wms.pilot.findings import Findings
from dirac_wms.wire.messages import Attribute


class Launcher:
    def __init__(self, config: PilotConfig, scratch: str, findings: Findings) -> None:
        self.findings = findings
        # What the pilot advertises because of it.
        self.attributes: dict[str, Attribute] = {}
        # Why this node should take no job.
        self.fault = ""

    def close(self) -> None:
        """The pilot is leaving, and no payload is left."""
