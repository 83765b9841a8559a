"""For systems that don't say why other people's jobs wait."""

from collections.abc import Callable
from dataclasses import replace

from dirac_wms.agents.batch.base import Load
from dirac_wms.agents.batch.throttle import queue_room
from dirac_wms.agents.settings import CeSettings

# A busy cluster always has a few idle CPUs, for which no job fits.
_IDLE_SHARE = 0.1


def competing(load: Load, settings: CeSettings, own: int, idle_share: Callable[[], float]) -> Load:
    """Jobs that wait beside idle CPUs are kept back by their owners' limits, so then only `own` count.

    It calls `idle_share` only if the queue would otherwise be full.
    """
    if own >= load.queued or queue_room(load, settings.max_queued_ratio).jobs:
        return load
    return replace(load, queued=own) if idle_share() > _IDLE_SHARE else load
