"""What the agent needs of anything that can run a pilot."""

import abc
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dirac_wms.agents.ledger import PilotEntry
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import WmsError
from dirac_wms.wire.messages import Resources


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


@dataclass(frozen=True, slots=True)
class Shape:
    """What one of the CE's pilots has."""

    resources: Resources
    platform: str
    scratch: str  # where pilots make their folders; empty is the worker's TMPDIR


class ComputingElement(abc.ABC):
    """Only the agent's thread calls it. Settings that can't work are a BadInput when it is made."""

    def __init__(self, settings: CeSettings, zipapp: Path, on_change: Callable[[], object]) -> None:
        """`on_change` may be called from any thread, to have the agent ask for the status now."""
        self.settings = settings
        self.zipapp = zipapp
        self.on_change = on_change

    @abc.abstractmethod
    def shape(self) -> Shape: ...

    @abc.abstractmethod
    def room(self, alive: Sequence[Status]) -> int:
        """How many more pilots it takes now, beside these. It is available while that is above 0."""

    @abc.abstractmethod
    def submit(self, pilot: PilotEntry) -> str:
        """Returns the batch id, or raises CeError."""

    @abc.abstractmethod
    def status(self, pilots: Sequence[PilotEntry]) -> list[Status]:
        """Of each, in order. An earlier agent may have submitted one, and died before noting its batch id."""

    @abc.abstractmethod
    def cancel(self, pilots: Sequence[PilotEntry]) -> None:
        """Asks them to end, without waiting."""

    @abc.abstractmethod
    def close(self, pilots: Sequence[PilotEntry]) -> None:
        """The agent is stopping. Returns once those pilots that shouldn't outlive it have ended."""
