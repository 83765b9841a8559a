"""What a batch CE can give one job: the site's settings and, where those say nothing, its largest node."""

import logging
import math
from collections.abc import Callable
from typing import Any

from dirac_wms.agents.batch.base import BatchSystem
from dirac_wms.agents.batch.errors import BatchError
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.limits import QUANTITY
from dirac_wms.core.pilot_sizes import RESOURCE_NAMES, USUAL_CORE_MEMORY_MB, ResourceName, Size, Sizing

log = logging.getLogger(__name__)

_REREAD_SECONDS = 600


def set_by_site(settings: CeSettings) -> dict[ResourceName, int]:
    given = settings.slots, settings.memory_mb, settings.disk_mb, settings.gpus
    return {name: amount for name, amount in zip(RESOURCE_NAMES, given, strict=True) if amount is not None}


class LargestNode:
    """Only `refresh` waits for the batch system. Any thread may read the rest."""

    def __init__(self, system: BatchSystem[Any], clock: Callable[[], float]) -> None:
        self._system = system
        self._clock = clock
        self._set = set_by_site(system.settings)
        self._node: Size | None = None
        self._has_asked = False
        self._reread_at = -math.inf if len(self._set) < len(RESOURCE_NAMES) else math.inf

    def refresh(self) -> None:
        """After a failure the last answer stands, since the CE can work without any."""
        if self._clock() < self._reread_at:
            return
        try:
            node = self._system.largest_node()
        except BatchError as error:
            log.warning("%s: can't tell how large its nodes are: %s", self._system.settings.name, error)
            self._reread_at = self._clock() + self._system.settings.poll_seconds
        else:
            amounts = {name: min(node[name], QUANTITY) for name in RESOURCE_NAMES} if node else {}
            self._node = Size().replacing(amounts) if amounts.get("cores") else None
            self._reread_at = self._clock() + _REREAD_SECONDS
        self._has_asked = True

    @property
    def most(self) -> Size:
        """Memory or disk of 0 is unknown."""
        return (self._node or Size()).replacing(self._set)

    @property
    def sizing(self) -> Sizing:
        node, default = self._node, Size().replacing(self._set)
        if node:
            follows = {name: getattr(node, name) for name in RESOURCE_NAMES if getattr(node, name)}
        else:
            # Until the system has answered, no job is to be told that it is too large.
            follows = {} if self._has_asked else {"cores": 0, "gpus": 0}
        follows.setdefault("memory_mb", 0)
        if node and node.memory_mb:
            core_memory_mb = min(node.memory_mb // node.cores, USUAL_CORE_MEMORY_MB)
        else:
            core_memory_mb = USUAL_CORE_MEMORY_MB // min(default.cores, 2)
        unset = tuple((name, most) for name, most in follows.items() if name not in self._set)
        return Sizing(default, unset, core_memory_mb)
