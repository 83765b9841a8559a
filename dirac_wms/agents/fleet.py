"""The local CE's pilots, from their submission to their end."""

import logging
from collections.abc import Callable

from dirac_wms.agents.backoff import Backoff
from dirac_wms.agents.ces.base import CeError, State, Status
from dirac_wms.agents.ces.local import LocalCe
from dirac_wms.agents.ledger import PilotEntry
from dirac_wms.agents.pilot_job import advertisement, pilot_config
from dirac_wms.agents.start_files import PLAIN, Start
from dirac_wms.wire.endpoint import Endpoint

log = logging.getLogger(__name__)


class Fleet:
    """Takes no pilots for a while after one dies at its start, and for longer after each further one."""

    def __init__(self, ce: LocalCe, clock: Callable[[], float]) -> None:
        self.ce = ce
        self.name = ce.settings.name
        self.alive: dict[PilotEntry, Status] = {}
        self._backoff = Backoff(clock)

    @property
    def pause_seconds(self) -> float:
        return self._backoff.pause_seconds

    def room(self) -> int:
        return 0 if self.pause_seconds else self.ce.room(list(self.alive.values()))

    def advertisement(self) -> dict[str, object]:
        why = (
            "It is paused because a pilot failed" if self.pause_seconds else "Its pilot has all of its slots"
        )
        settings = self.ce.settings
        return advertisement(settings, self.ce.shape(), settings.lifetime_seconds, "" if self.room() else why)

    def adopt(self, pilot: PilotEntry) -> None:
        self.alive[pilot] = Status(State.UNKNOWN)

    def submit(self, pilot: PilotEntry, site: str, endpoint: Endpoint, start: Start = PLAIN) -> None:
        """Afterwards the pilot's record has either a batch id or the reason for its end."""
        try:
            settings = self.ce.settings
            config = pilot_config(
                settings, self.ce.shape(), settings.lifetime_seconds, pilot, site, endpoint, start
            )
            config.save(str(pilot.settings_file))
            pilot.record.batch_id = self.ce.submit(pilot)
        except (CeError, OSError) as error:
            pilot.record.ended = f"The pilot could not be submitted: {error}"
            self._back_off(pilot)
        else:
            self.alive[pilot] = Status(State.QUEUED)
            log.info("%s: submitted pilot %d as %s", self.name, pilot.record.id, pilot.record.batch_id)

    def refresh(self) -> list[PilotEntry]:
        """Returns the pilots that have ended since the last time, with the reasons in their records."""
        pilots = list(self.alive)
        try:
            self.alive.update(zip(pilots, self.ce.status(pilots), strict=True))
        except CeError as error:
            log.warning("%s: no status, so its pilots count as alive: %s", self.name, error)
        ended = [pilot for pilot in pilots if self.alive[pilot].state is State.ENDED]
        for pilot in ended:
            status = self.alive.pop(pilot)
            pilot.record.ended = status.reason
            if status.failed_at_start:
                self._back_off(pilot)
            else:
                self._backoff.reset()
                log.info("%s: pilot %d ended: %s", self.name, pilot.record.id, status.reason)
        return ended

    def _back_off(self, pilot: PilotEntry) -> None:
        pause, record = self._backoff.fail(), pilot.record
        log.warning(
            "%s: pilot %d died at its start; pausing %.0f s: %s", self.name, record.id, pause, record.ended
        )
