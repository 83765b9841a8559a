"""The longest wall time that a CE's batch jobs may ask for, which a site can change at any time."""

import logging
import math
import re
from collections.abc import Callable
from typing import Any

from dirac_wms.agents.batch.base import BatchSystem
from dirac_wms.agents.batch.errors import BatchError
from dirac_wms.core.pilot_sizes import ResourceMinutes

log = logging.getLogger(__name__)

_REREAD_SECONDS = 600
_ABOUT_TIME = re.compile(r"time|wall|minutes|h_rt|runlimit", re.IGNORECASE)


class WallLimit:
    """`lifetime_seconds` stands until the system objects to it, since a site may route long jobs to a queue
    other than the one whose limit we can read. For one thread, though any may read the limits.
    """

    def __init__(self, system: BatchSystem[Any], clock: Callable[[], float]) -> None:
        self.seconds = system.settings.lifetime_seconds  # 0 is no limit
        self.resource_minutes: ResourceMinutes = ()  # which leave a large job less
        self._system = system
        self._clock = clock
        self._is_known = self._trusts_setting = bool(self.seconds)
        self._read_at = -math.inf

    @property
    def is_due(self) -> bool:
        return not self._trusts_setting and self._clock() >= self._read_at + _REREAD_SECONDS

    def note_objection(self, words: str) -> None:
        """The system has refused a job in these words, or won't start it."""
        if _ABOUT_TIME.search(words):
            self._trusts_setting, self._read_at = False, -math.inf

    def refresh(self) -> None:
        """Reads the limit if that is due. Raises BatchError only while no limit is known."""
        if not self.is_due:
            return
        settings = self._system.settings
        try:
            limit = self._system.longest_seconds()
            self.resource_minutes = self._system.resource_minutes()
        except BatchError:
            if not self._is_known:
                raise
            return
        seconds = min(filter(None, (settings.lifetime_seconds, limit)), default=0)
        if self._is_known and seconds != self.seconds:
            log.info(
                "%s: the limit on wall time is now %s", settings.name, f"{seconds} s" if seconds else "gone"
            )
        self.seconds, self._is_known, self._read_at = seconds, True, self._clock()
