"""What the agent needs of a CE. `LocalCe`, `BatchCe` and `DirectCe` provide it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from dirac_wms.agents.outbox import PilotNews
from dirac_wms.agents.pilot_files import PLAIN, Start
from dirac_wms.agents.settings import CeSettings
from dirac_wms.agents.state import PilotEntry
from dirac_wms.core.pilot_sizes import Size
from dirac_wms.wire.endpoint import Endpoint


class ComputingElement(ABC):
    """Only `close` may wait for a batch system. The defaults are those of a CE that takes no pilots."""

    def __init__(self, settings: CeSettings) -> None:
        self.settings = settings
        self.name = settings.name

    def adopt(self, pilot: PilotEntry, unwanted: bool) -> None:
        """Takes over an earlier agent's pilot, before `start`, and cancels it if it is unwanted."""
        raise NotImplementedError

    def start(self) -> None:  # noqa: B027
        """Begins the work that needs no server."""

    @abstractmethod
    def advertisement(self) -> dict[str, object]: ...

    def note_registered(self) -> None:  # noqa: B027
        """The server has taken its first advertisement."""

    def note_surplus(self, counts: Mapping[Size | None, int]) -> None:  # noqa: B027
        """So many of its queued pilots of each size have no job."""

    @property
    def pause_seconds(self) -> float:
        """How much longer it takes no pilots because some have failed."""
        return 0.0

    def room(self, size: Size | None = None) -> int:
        """How many pilots of this size it takes now."""
        return 0

    def new_job_name(self) -> str:
        """By which a batch system will know the next pilot. It goes on record before `submit`."""
        return ""

    def submit(self, pilot: PilotEntry, site: str, endpoint: Endpoint, start: Start = PLAIN) -> None:
        """Only while it has room. The outcome comes as news."""
        raise NotImplementedError

    def take_news(self) -> list[PilotNews]:
        """What has become of its pilots since the last call."""
        return []

    @abstractmethod
    def close(self) -> None:
        """The agent is stopping."""
