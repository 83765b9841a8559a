"""What this process counts and times as it works. They start from zero with the process."""

from collections.abc import Mapping, Sized

from prometheus_client import CollectorRegistry, Counter, Histogram

from dirac_wms.core.retry import Outcome

_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60)


class Meters:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        attempts = Counter("dirac_wms_attempts", "Attempts that ended.", ["outcome"], registry=registry)
        # Each outcome is there from the start, or a rate would miss its first occurrence.
        self._attempts = {outcome: attempts.labels(outcome.value) for outcome in Outcome}
        self.lost_leases = Counter("dirac_wms_leases_lost", "Pilots whose lease ran out.", registry=registry)
        self.match_seconds = Histogram(
            "dirac_wms_match_seconds",
            "The transaction that answers a batch of pilots' calls.",
            buckets=_BUCKETS,
            registry=registry,
        )
        self.operation_seconds = Histogram(
            "dirac_wms_operation_seconds",
            "Users' and agents' calls.",
            ["operation"],
            buckets=_BUCKETS,
            registry=registry,
        )

    def count_attempts(self, closed: Mapping[tuple[Outcome, str], Sized]) -> None:
        """`closed` has the jobs by outcome and message, of a transaction that has committed."""
        for (outcome, _), jobs in closed.items():
            self._attempts[outcome].inc(len(jobs))
