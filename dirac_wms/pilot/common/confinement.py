"""What a site has said of how payloads are to be kept apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

# What a pilot advertises: the method that works on its node or "none", and in that case why.
ISOLATION_ATTRIBUTE = "Isolation"
ISOLATION_FAULT_ATTRIBUTE = "IsolationFault"
# Whether a job that is confined can run in a container too.
CONFINED_APPTAINER_ATTRIBUTE = "ConfinedApptainer"
# They confine a payload under the pilot's own account. `auto` takes the first that works.
SANDBOX_METHODS = ("namespaces", "bubblewrap", "landlock")


class Confinement(NamedTuple):
    method: str = "auto"  # or one of SANDBOX_METHODS, "sudo" or "none"
    accounts: Mapping[str, str] = {}  # by owner
    bind: Sequence[str] = ()
    bind_unsearched: Sequence[str] = ()
    bind_writable: Sequence[str] = ()
    hide: Sequence[str] = ()  # with the folders that the agent knows to be private
    audit_log: str = ""
    apptainer: str = "apptainer"  # empty: no containers here
    apptainer_options: Sequence[str] = ()
    cgroups: bool = True
