"""The verdicts that the filter has reached, by queue and resource."""

from dirac_wms.services.expressions import Verdict
from dirac_wms.services.queues import Queue
from dirac_wms.services.resources import Resource

_MOST = 200_000
_FITS = Verdict()


class Verdicts:
    """Each node is a resource of its own, so nearly every match may add one. They take about 40 bytes.

    Threads can share it: all that a race can lose is a verdict, which is then reached again.
    """

    def __init__(self) -> None:
        self._by_queue: dict[Queue, dict[Resource, Verdict]] = {}
        self._count = 0

    def get(self, queue: Queue, resource: Resource) -> Verdict | None:
        known = self._by_queue.get(queue)
        return known.get(resource) if known else None

    def put(self, queue: Queue, resource: Resource, verdict: Verdict) -> Verdict:
        if self._count >= _MOST:
            self._by_queue, self._count = {}, 0
        self._count += 1
        self._by_queue.setdefault(queue, {})[resource] = _FITS if verdict == _FITS else verdict
        return verdict
