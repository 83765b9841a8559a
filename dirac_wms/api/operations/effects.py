"""What an operation does, judged by its name. One that isn't known to be harmless counts as a change."""

import re
from enum import Enum, auto

from dirac_wms.core.identity import Right


class Effect(Enum):
    GREETS = auto()  # gives nothing that the token doesn't
    READS = auto()
    SUBMITS = auto()  # adds work of the caller's own
    SERVES = auto()  # an agent's routine
    CANCELS = auto()
    CHANGES = auto()

    @property
    def is_action(self) -> bool:
        """Whether it belongs in the audit trail, when an operator or an agent does it."""
        return self in (Effect.CANCELS, Effect.CHANGES)


_NAMES = {
    Effect.GREETS: r"whoAmI|createPortalLink",
    Effect.READS: r"(get|list|wait|why|explain)([A-Z]\w*)?|markFetched",
    Effect.SUBMITS: r"submit|submitJob|putSandbox|markJobs",
    Effect.SERVES: r"startAgent|pollDemand|createPilot|updatePilots?|putPilotLog",
    Effect.CANCELS: r"(kill|delete)Jobs?",
}
# What a token that is narrowed by scopes needs.
RIGHTS = {
    Effect.READS: Right.READ,
    Effect.SUBMITS: Right.CREATE,
    Effect.SERVES: Right.MODIFY,
    Effect.CANCELS: Right.CANCEL,
    Effect.CHANGES: Right.MODIFY,
}


def effect_of(name: str) -> Effect:
    return next((effect for effect, names in _NAMES.items() if re.fullmatch(names, name)), Effect.CHANGES)
