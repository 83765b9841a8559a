"""Starts payloads in the way that the site and the job ask for."""

from __future__ import annotations

import logging
import os
import shutil
import sys
from functools import cached_property
from typing import TYPE_CHECKING

from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.pilot.common.confinement import (
    CONFINED_APPTAINER_ATTRIBUTE,
    ISOLATION_ATTRIBUTE,
    ISOLATION_FAULT_ATTRIBUTE,
    SANDBOX_METHODS,
    Confinement,
)
from dirac_wms.pilot.common.job_command import LIVE_FOLDER
from dirac_wms.pilot.common.node_facts import Findings
from dirac_wms.pilot.host.cgroups import Cgroups
from dirac_wms.pilot.isolation.audit import AuditLog
from dirac_wms.wire.messages import Assignment, Attribute

if TYPE_CHECKING:
    from dirac_wms.pilot.common.loop import Loop
    from dirac_wms.pilot.host.supervisor import Supervisor
    from dirac_wms.pilot.isolation.pool import Maker, Pool
    from dirac_wms.pilot.payload.workspace import Workspace
    from dirac_wms.pilot.payload.wrapping import Wrapping

log = logging.getLogger(__name__)

# One account that has been locked must not close the node to everybody.
_ACCOUNTS_TO_TRY = 3
_LAUNCHER_IDLE_SECONDS = 30.0


class Starter:
    """Making it tries out the site's accounts and the node's Apptainer. Call `attach` before any job."""

    _loop: Loop
    _supervisor: Supervisor

    def __init__(
        self, config: PilotConfig, scratch: str, findings: Findings, sandbox: tuple[str, str] | None
    ) -> None:
        self.findings = findings
        self.file_systems = config.file_systems
        self._scratch = scratch
        self._idle_seconds = min(_LAUNCHER_IDLE_SECONDS, config.max_idle_seconds / 2)
        self._settings = settings = Confinement(**(config.isolation or {}))
        self.audit = AuditLog(settings.audit_log) if settings.audit_log else None
        self.cgroups = Cgroups(scratch) if settings.cgroups else None
        # What the pilot advertises because of it.
        self.attributes: dict[str, Attribute] = {"HasApptainer": False, ISOLATION_ATTRIBUTE: "none"}
        self._apptainer = shutil.which(settings.apptainer) if settings.apptainer else None
        # Why this node should take no job.
        self.fault = self._check_audit_log()
        owner = self._settle_method(sandbox)
        if self._apptainer:
            self._try_apptainer(owner)

    def attach(self, loop: Loop, supervisor: Supervisor) -> None:
        self._loop, self._supervisor = loop, supervisor

    @cached_property
    def wrapping(self) -> Wrapping:
        # A pilot that only runs plain payloads never loads all this.
        from dirac_wms.pilot.payload.wrapping import Wrapping

        return Wrapping(self._settings, self._scratch, lambda: self._maker)

    @cached_property
    def pool(self) -> Pool | None:
        """None unless the node's method is a sandbox."""
        if not self._maker:
            return None
        from dirac_wms.pilot.isolation.pool import Pool

        self._maker.helpers.on_spawn = self._supervisor.ignore
        return Pool(self._maker, self._loop, self._idle_seconds)

    def is_plain(self, job: Assignment) -> bool:
        """Whether its program can be started directly, by the pilot or by a sandbox's launcher."""
        return not (self.findings.wrappers or job.get("container") or "places" in job)

    def hand_over(self, job: Assignment, workspace: Workspace) -> None:
        """Readies an isolated job's account or sandbox, once the inputs are in. It blocks."""
        if workspace.sandbox and self._maker:
            self._maker.open(workspace.sandbox, bool(job.get("gpus")), workspace.shared)
        elif not workspace.is_reused:
            self.wrapping.hand_over(workspace)

    @cached_property
    def _maker(self) -> Maker | None:
        if (method := self.attributes[ISOLATION_ATTRIBUTE]) not in SANDBOX_METHODS:
            return None
        from dirac_wms.pilot.isolation.pool import Maker

        # The pilot's settings, or its spool.
        given = [os.path.abspath(word) for word in sys.argv[1:] if os.path.exists(word)]
        settings = self._settings._replace(hide=[*self._settings.hide, *given])
        programs = [os.path.abspath(self._apptainer)] if self._apptainer else []
        shown = [*self.findings.folders, f"{self._scratch}/{LIVE_FOLDER}"]
        return Maker(str(method), settings, self._scratch, programs, shown, self.file_systems)

    def _check_audit_log(self) -> str:
        try:
            if self.audit:
                self.audit.check()
        except OSError as error:
            return f"The audit log {self._settings.audit_log} can't be written: {error.strerror}"
        return ""

    def _settle_method(self, sandbox: tuple[str, str] | None) -> str | None:
        """An owner for whom it works."""
        wanted, owner = self._settings.method, ""
        if wanted == "sudo":
            method, (owner, cause) = "sudo", self._try_accounts()
        else:
            method, cause = sandbox or ("none", f"The CE's isolation.method is {wanted}")
        if not cause:
            self.attributes[ISOLATION_ATTRIBUTE] = method
            return owner
        self.attributes[ISOLATION_FAULT_ATTRIBUTE] = cause
        if wanted not in ("auto", "none"):
            self.fault = self.fault or cause
        return None

    def _try_accounts(self) -> tuple[str, str]:
        """The last owner that was tried, and why that failed, if it did."""
        owners = {account: owner for owner, account in self._settings.accounts.items()}
        for owner in list(owners.values())[:_ACCOUNTS_TO_TRY] or [""]:
            if not (cause := self.wrapping.trial(owner, isolate=True, contain=False)):
                break
        return owner, cause

    def _try_apptainer(self, owner: str | None) -> None:
        """Where it can't run in a sandbox, it may still serve the jobs that need none."""
        method = self.attributes[ISOLATION_ATTRIBUTE]
        cause = "Landlock allows no mounts" if method == "landlock" else ""
        cause = cause or self.wrapping.trial(owner or "", isolate=owner is not None, contain=True)
        if owner is not None:
            self.attributes[CONFINED_APPTAINER_ATTRIBUTE] = not cause
        if cause and method in SANDBOX_METHODS:
            log.warning("Apptainer doesn't work for confined jobs here: %s", cause)
            cause = self.wrapping.trial("", isolate=False, contain=True)
        self.attributes["HasApptainer"] = not cause
        if cause:
            log.warning("Apptainer doesn't work here: %s", cause)
