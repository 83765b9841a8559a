"""What a pilot finds out before its first call: the node, its own time, and whether it may take jobs."""

from __future__ import annotations

import logging
import os

from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.pilot.common.node_facts import Findings
from dirac_wms.pilot.host import node
from dirac_wms.pilot.host.deadlines import Deadlines
from dirac_wms.pilot.host.lifetime import Lifetime
from dirac_wms.pilot.payload.starter import Starter
from dirac_wms.wire.messages import Node
from dirac_wms.wire.startup import FAULT_ATTRIBUTE, FAULT_PREFIX

log = logging.getLogger(__name__)


class Prepared:
    """Make it before the supervisor, which would take the programs that it runs for a payload's orphans."""

    def __init__(
        self, config: PilotConfig, scratch: str, sandbox: tuple[str, str] | None, fault: str
    ) -> None:
        """`sandbox` is the method that works and the fault, if the CE's setting asks for a sandbox.

        `fault` is what is already known to be wrong with the node.
        """
        self._config = config
        self.fault = ""
        self.lifetime = Lifetime(config)
        self.node = node.describe(config, scratch)
        log.info("Started on %s with %s", self.node["host"], self.node["total"])
        self._own = self.node["attributes"]
        # In direct mode the batch job's limits are the one job's, and the agent answers for them.
        has_life = bool(config.url)
        self.deadlines = Deadlines(os.environ, self.node["total"]["cores"]) if has_life else None
        if self.deadlines:
            self.lifetime.heed_batch_system(*self.deadlines.earliest())
        if shortfall := node.shortfall(config, self.node["total"]):
            log.warning("It offers less, since %s", shortfall)
            # In direct mode the job has been matched to all that was asked for.
            fault = fault or (shortfall if config.trial or not has_life else "")
        findings = Findings(self._own)
        if config.manifests and not fault:
            from dirac_wms.pilot.startup.validation import validate

            findings = validate(
                config, scratch, self._own, self.node["total"]["cores"], self.lifetime.leave_at
            )
        self.starter = Starter(config, scratch, findings, sandbox)
        fault = fault or findings.fault or self.starter.fault
        try:
            self.lifetime.heed(findings.attributes if has_life else {})
        except ValueError as error:
            fault = fault or str(error)
        if fault:
            self.fail(fault)
        else:
            self._advertise(findings)
        self._sound = self.node

    def fail(self, cause: str) -> None:
        """It offers nothing from now on, so nobody counts it as idle, and its idle time is its hold."""
        self.fault = FAULT_PREFIX + " ".join(cause.encode(errors="replace").decode().split())[:800]
        self.lifetime.idle_seconds = self._config.failure_hold_seconds
        log.error("%s", self.fault)
        self.node = self._faulty(self.fault)

    def update(self, passing_fault: str) -> None:
        """After its deadline has moved, or a fault that may pass has come or gone."""
        if self.fault:
            return
        if passing_fault:
            self.node = self._faulty(FAULT_PREFIX + passing_fault)
        else:
            attributes = {**self._sound["attributes"], **self.lifetime.attributes()}
            self.node = {**self._sound, "attributes": attributes}

    def _faulty(self, fault: str) -> Node:
        return {
            "host": self.node["host"],
            "total": {**self.node["total"], "cores": 0},
            "attributes": {**self._own, FAULT_ATTRIBUTE: fault},
        }

    def _advertise(self, findings: Findings) -> None:
        """What the pilot itself goes by stands above what scripts say."""
        facts = {**self.starter.attributes, **self.lifetime.attributes()}
        taken = {name.lower() for name in (*facts, FAULT_ATTRIBUTE)}
        attributes = {name: value for name, value in findings.attributes.items() if name.lower() not in taken}
        expressions = {name: text for name, text in findings.expressions.items() if name.lower() not in taken}
        given = (*attributes, *expressions, *(self._config.attributes or ()))
        if "glidein_maxmemmbs" not in map(str.lower, given):
            attributes["GLIDEIN_MaxMemMBs"] = self.node["total"]["memory_mb"]
        self.node["attributes"] = {**attributes, **facts}
        if expressions:
            self.node["expressions"] = expressions
        if findings.withdrawn:
            self.node["withdrawn"] = list(findings.withdrawn)
        log.info("Advertising %s", {**self.node["attributes"], **expressions})
