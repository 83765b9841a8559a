"""Remembers which queues each pilot can never take.

Jobs that fit nowhere have used nothing, so fair share would try them first in every batch.
"""

import time
from collections.abc import Iterable

from dirac_wms.services.jobdb.queues import Queue
from dirac_wms.services.matching.expression_workers import Request
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.matching.resources import Resource

_MOST_QUEUES, _MOST_RESOURCES = 10_000, 20_000
# Another thread may change the rules while a refusal is being learned, so none is trusted for ever.
_MEMORY_SECONDS = 600


class RefusalCache:
    """A queue is a bit, and a resource has a number made of them. For one thread at a time."""

    def __init__(self, match: Filter) -> None:
        self._match = match
        self._rules = match.rules
        self._forget_at = 0.0
        self._bits: dict[int, int] = {}
        self._refused: dict[Resource, int] = {}
        # Refusals that stand only until a late worker has answered.
        self._provisional: dict[Request, tuple[Resource, int]] = {}

    def begin(self) -> None:
        """Call it before each plan. Bits from an earlier plan mean nothing afterwards."""
        too_many = len(self._bits) > _MOST_QUEUES or len(self._refused) > _MOST_RESOURCES
        if too_many or self._rules is not self._match.rules or time.monotonic() >= self._forget_at:
            self._forget_at = time.monotonic() + _MEMORY_SECONDS
            self._rules, self._bits, self._refused = self._match.rules, {}, {}
            self._provisional = {}
        for request in [request for request in self._provisional if request.done.is_set()]:
            resource, bit = self._provisional.pop(request)
            self._refused[resource] &= ~bit

    def bit(self, queue: Queue) -> int:
        """0 unless some resource is known to refuse it."""
        return self._bits.get(queue.id, 0)

    def refused_by(self, resource: Resource) -> int:
        return self._refused.get(resource, 0)

    def learn(self, queue: Queue, resources: Iterable[Resource]) -> None:
        bit = self.bit(queue)
        for resource in resources:
            if self.refused_by(resource) & bit:
                continue
            request = self._match.evaluator.late_request(queue, resource)
            if request or self._match.rules_out(queue, resource):
                bit = bit or self._bits.setdefault(queue.id, 1 << len(self._bits))
                self._refused[resource] = self.refused_by(resource) | bit
                if request:
                    self._provisional[request] = resource, bit
