"""What the agent needs of anything that can run a pilot."""

import enum
from dataclasses import dataclass

from dirac_wms.core.errors import WmsError


class CeError(WmsError):
    """The CE didn't do as asked, in its own words. It may do so later."""

    code = "ce_error"


class State(enum.Enum):
    QUEUED = "queued"
    RUNNING = "running"
    UNKNOWN = "unknown"  # it still counts as alive
    ENDED = "ended"


@dataclass(frozen=True, slots=True)
class Status:
    state: State
    reason: str = ""  # why it ended
    failed_at_start: bool = False
