"""One CE's pilots, from their submission to their end."""

import logging
import random
from collections.abc import Callable

from dirac_wms.agents.ces.base import CeError, ComputingElement, State, Status
from dirac_wms.agents.ledger import PilotEntry
from dirac_wms.pilot.config import PilotConfig
from dirac_wms.wire.endpoint import Endpoint

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 300.0


class Fleet:
    """Takes no pilots for a while after one dies at its start, and for longer after each further one."""

    def __init__(self, ce: ComputingElement, clock: Callable[[], float]) -> None:
        self.ce = ce
        self.name = ce.settings.name
        self.alive: dict[PilotEntry, Status] = {}
        self._clock = clock
        self._failures = 0
        self._resume_at = 0.0

    @property
    def pause_seconds(self) -> float:
        return max(0.0, self._resume_at - self._clock())

    def room(self) -> int:
        return 0 if self.pause_seconds else self.ce.room(list(self.alive.values()))

    def advertisement(self) -> dict[str, object]:
        settings, shape = self.ce.settings, self.ce.shape()
        return {
            "name": self.name,
            "type": settings.type,
            "available": self.room() > 0,
            **shape.resources,
            "seconds": settings.lifetime_seconds,
            "tags": settings.tags,
            "platform": shape.platform,
            "attributes": settings.attributes,
            "storage_elements": settings.storage_elements,
        }

    def adopt(self, pilot: PilotEntry) -> None:
        self.alive[pilot] = Status(State.UNKNOWN)

    def submit(self, pilot: PilotEntry, site: str, endpoint: Endpoint) -> None:
        """Afterwards the pilot's record has either a batch id or the reason for its end."""
        try:
            self._config(pilot, site, endpoint).save(str(pilot.settings_file))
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
                self._failures = 0
                log.info("%s: pilot %d ended: %s", self.name, pilot.record.id, status.reason)
        return ended

    def _back_off(self, pilot: PilotEntry) -> None:
        ceiling = min(_LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * 2 ** min(self._failures, 20))
        pause = ceiling * random.uniform(0.75, 1)
        self._failures += 1
        self._resume_at = self._clock() + pause
        record = pilot.record
        log.warning(
            "%s: pilot %d died at its start; pausing %.0f s: %s", self.name, record.id, pause, record.ended
        )

    def _config(self, pilot: PilotEntry, site: str, endpoint: Endpoint) -> PilotConfig:
        settings, shape = self.ce.settings, self.ce.shape()
        folder = f"dirac-wms-pilot-{pilot.folder.name}"
        return PilotConfig(
            url=endpoint.url,
            token=endpoint.token,
            fingerprint=endpoint.fingerprint,
            site=site,
            scratch=f"{shape.scratch}/{folder}" if shape.scratch else folder,
            **shape.resources,
            platform=shape.platform,
            lifetime_seconds=settings.lifetime_seconds,
            max_idle_seconds=settings.max_idle_seconds,
            give_up_seconds=settings.give_up_seconds,
            kill_grace_seconds=settings.kill_grace_seconds,
            cache_mb=settings.cache_mb,
            copy_commands=settings.copy_commands,
        )
