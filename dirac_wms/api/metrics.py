"""What `/metrics` shows. It needs no token, so it names no user."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dirac_wms.services.wms import Wms


class Metrics(Collector):
    def __init__(self, wms: Wms) -> None:
        self._wms = wms
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._requests = Counter(
            "dirac_wms_requests", "HTTP requests answered.", ["status"], registry=self._registry
        )

    def count_request(self, status: int) -> None:
        self._requests.labels(status).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        counters, backlogs = self._wms.counters(), self._wms.db.read(self._wms.queues.backlogs)
        yield CounterMetricFamily("dirac_wms_jobs_submitted", "Job ids given out.", counters["job"])
        yield CounterMetricFamily("dirac_wms_state_changes", "Rows of history.", counters["history"])
        yield GaugeMetricFamily("dirac_wms_queues", "Grid queues that have jobs.", len(backlogs))
        yield GaugeMetricFamily(
            "dirac_wms_jobs_waiting", "Jobs in grid queues.", sum(b.waiting for b in backlogs)
        )
        yield GaugeMetricFamily(
            "dirac_wms_jobs_leased", "Jobs that pilots hold.", sum(b.active for b in backlogs)
        )
