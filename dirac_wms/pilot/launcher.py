"""Starts payloads in the way that the site and the job ask for."""

from __future__ import annotations

import logging
import shutil
from functools import cached_property
from typing import TYPE_CHECKING

from dirac_wms.pilot.audit import AuditLog
from dirac_wms.pilot.cgroups import Cgroups
from dirac_wms.pilot.config import PilotConfig
from dirac_wms.pilot.confinement import ISOLATION_ATTRIBUTE, ISOLATION_FAULT_ATTRIBUTE, Confinement
from dirac_wms.pilot.findings import Findings
from dirac_wms.wire.messages import Assignment, Attribute

if TYPE_CHECKING:
    from dirac_wms.pilot.ways import Ways

log = logging.getLogger(__name__)

# One account that has been locked must not close the node to everybody.
_ACCOUNTS_TO_TRY = 3


class Launcher:
    """Making it tries out what the site says that the node has, and costs nothing if that is nothing."""

    def __init__(self, config: PilotConfig, scratch: str, findings: Findings) -> None:
        self.findings = findings
        self.file_systems = config.file_systems
        self._scratch = scratch
        self._settings = settings = Confinement(**(config.isolation or {}))
        self.audit = AuditLog(settings.audit_log) if settings.audit_log else None
        self.cgroups = Cgroups(scratch) if settings.cgroups else None
        # What the pilot advertises because of it.
        self.attributes: dict[str, Attribute] = {"HasApptainer": False, ISOLATION_ATTRIBUTE: "none"}
        # Why this node should take no job.
        self.fault = self._check_audit_log()
        owner = self._try_method()
        if settings.apptainer and shutil.which(settings.apptainer):
            cause = self.ways.trial(owner or "", isolate=owner is not None, contain=True)
            self.attributes["HasApptainer"] = not cause
            if cause:
                log.warning("Apptainer doesn't work here: %s", cause)

    @cached_property
    def ways(self) -> Ways:
        # A pilot that only runs plain payloads never loads all this.
        from dirac_wms.pilot.ways import Ways

        return Ways(self._settings, self._scratch)

    def is_plain(self, job: Assignment) -> bool:
        """Whether the pilot can start its program directly."""
        return not (self.findings.wrappers or job.get("isolate") or job.get("container") or "places" in job)

    def _check_audit_log(self) -> str:
        try:
            if self.audit:
                self.audit.check()
        except OSError as error:
            return f"The audit log {self._settings.audit_log} can't be written: {error.strerror}"
        return ""

    def _try_method(self) -> str | None:
        """An owner for whom it works."""
        method, cause = self._settings.method, ""
        if method == "none":
            self.attributes[ISOLATION_FAULT_ATTRIBUTE] = "The CE's isolation.method is none"
            return None
        owners = {account: owner for owner, account in self._settings.accounts.items()}
        for owner in list(owners.values())[:_ACCOUNTS_TO_TRY] or [""]:
            if not (cause := self.ways.trial(owner, isolate=True, contain=False)):
                self.attributes[ISOLATION_ATTRIBUTE] = method if method == "sudo" else "bubblewrap"
                return owner
        self.attributes[ISOLATION_FAULT_ATTRIBUTE] = cause
        if method != "auto":
            self.fault = self.fault or cause
        return None
