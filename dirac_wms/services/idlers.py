"""Remembers one pilot with free room on each CE, for the plans that its call is not part of.

The room that an ending job leaves under a limit is offered first to the pilot that ran it. Without this,
a job that fits only other pilots would never get any.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from dirac_wms.services.resources import Resource, Room


class Idler(NamedTuple):
    pilot_id: int
    resource: Resource
    whole: Room
    seen_at: float


class Idlers:
    """For one thread at a time."""

    def __init__(self, memory_seconds: float) -> None:
        self._memory_seconds = memory_seconds
        self._by_ce: dict[str, Idler] = {}

    def note(self, idlers: Iterable[Idler]) -> None:
        self._by_ce.update((idler.resource.ce_name, idler) for idler in idlers)

    def forget(self, pilot_ids: Collection[int], now: float) -> None:
        """These, who are calling again, and those who have been silent."""
        self._by_ce = {
            name: idler
            for name, idler in self._by_ce.items()
            if idler.pilot_id not in pilot_ids and now - idler.seen_at < self._memory_seconds
        }

    def all(self) -> list[Idler]:
        return list(self._by_ce.values())
