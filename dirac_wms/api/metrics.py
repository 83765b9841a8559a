"""What `/metrics` shows. It needs no token, so it names no user."""

import time
from collections import Counter as Tally
from collections.abc import Iterator, Mapping
from concurrent.futures import wait
from typing import Any

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dirac_wms.api.http.admission import Admission
from dirac_wms.api.http.connections import Connections
from dirac_wms.core.states import State
from dirac_wms.services.health import Health, Probe, Pulse
from dirac_wms.services.wms import Wms

# Prometheus gives up after 10 seconds, and would then not learn which database hangs.
_PATIENCE_SECONDS = 5


class Metrics(Collector):
    def __init__(self, wms: Wms, *others: Collector) -> None:
        self._wms = wms
        self._health = Health(wms)
        self._registry = CollectorRegistry()
        self._registry.register(self)
        for other in others:
            self._registry.register(other)
        ProcessCollector(registry=self._registry)
        self._requests = Counter(
            "dirac_wms_requests", "HTTP requests answered.", ["status"], registry=self._registry
        )

    def count_request(self, status: int) -> None:
        self._requests.labels(status).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        probes: list[Probe[Any]] = [self._health.pulse, self._health.states, self._health.archive]
        readings = [probe.start() for probe in probes]
        for probe, reading in zip(probes, readings, strict=True):
            # From the reading's own start, so that scrapes don't pile up behind one that hangs.
            wait([reading], max(probe.began_at + _PATIENCE_SECONDS - time.monotonic(), 0))
        pulse, states, archive = (reading.result() if reading.done() else None for reading in readings)
        answers = {"job": pulse is not None, "provenance": archive is not None}
        yield _gauges("database_up", "Whether the database answers.", "database", answers)
        if pulse:
            yield from _of_pulse(pulse)
        if states is not None:
            counts = {state.value: states[state.value] for state in State}
            yield _gauges("jobs", "Jobs in the Job DB, without parents.", "state", counts)
        yield from self._of_duties()
        if sign_on := self._wms.tokens.sign_on:
            fetched = {ring.issuer.name: not ring.fault for ring in sign_on.rings.values()}
            yield _gauges("issuer_up", "0 if the last fetch of the issuer's keys failed.", "issuer", fetched)
        yield from self._wms.db.meters.registry.collect()

    def _of_duties(self) -> Iterator[Metric]:
        failures, failing = Tally[str](), Tally[str]()
        for duty in self._wms.duties:
            failures[duty.name] += duty.failures
            failing[duty.name] |= duty.failing
        family = CounterMetricFamily("dirac_wms_duty_failures", "Passes that failed.", labels=["duty"])
        for name, count in failures.items():
            family.add_metric([name], count)
        yield family
        yield _gauges("duty_failing", "Whether the duty's last pass failed.", "duty", failing)


class Load(Collector):
    """How near the server is to its limits, and what it has turned away."""

    def __init__(self, admission: Admission, connections: Connections) -> None:
        self._admission = admission
        self._connections = connections

    def collect(self) -> Iterator[Metric]:
        lanes, connections = self._admission.lanes, self._connections
        refusals = CounterMetricFamily(
            "dirac_wms_refusals", "Requests turned away at a limit.", labels=["callers", "limit"]
        )
        for lane in lanes:
            for limit, count in lane.refusals.items():
                refusals.add_metric([lane.name, limit], count)
        yield refusals
        dropped = CounterMetricFamily("dirac_wms_connections_dropped", "By the server.", labels=["cause"])
        for cause, count in connections.dropped.items():
            dropped.add_metric([cause], count)
        yield dropped
        yield GaugeMetricFamily("dirac_wms_connections", "Open connections.", len(connections.open))
        yield GaugeMetricFamily("dirac_wms_connections_limit", "The most there may be.", connections.most)
        waiting = {lane.name: self._admission.waiting(lane) for lane in lanes}
        yield _gauges("requests_queued", "Requests that wait for their turn.", "callers", waiting)
        for name, meaning, room in (
            ("requests_open", "Requests that were let in and aren't over, held ones too.", "connections"),
            ("request_bytes", "Of the bodies of open requests.", "bodies"),
            ("reply_bytes", "Of large replies that haven't been read.", "replies"),
        ):
            yield _gauges(name, meaning, "callers", {lane.name: lane.rooms[room].used for lane in lanes})


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"dirac_wms_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _of_pulse(pulse: Pulse) -> Iterator[Metric]:
    yield CounterMetricFamily("dirac_wms_jobs_submitted", "Job ids given out.", pulse.counters["job"])
    yield CounterMetricFamily("dirac_wms_state_changes", "Rows of history.", pulse.counters["history"])
    for name, meaning, value in (
        ("queues", "Grid queues that have jobs.", pulse.queues),
        ("jobs_waiting", "Jobs in grid queues.", pulse.waiting),
        ("jobs_leased", "Jobs that pilots hold.", pulse.leased),
        ("longest_wait_seconds", "Of the jobs at the heads of the queues.", pulse.longest_wait_seconds),
        ("jobs_departing", "Jobs that the archiver has taken up and not yet cleared.", pulse.departing),
        ("restore_paused", "1 from a restore until `db resume`.", int(pulse.is_paused)),
        ("sandbox_bytes", "What counts against users' quotas.", pulse.sandbox_bytes),
    ):
        yield GaugeMetricFamily(f"dirac_wms_{name}", meaning, value)
    pilots = GaugeMetricFamily("dirac_wms_pilots", "Pilots that haven't ended.", labels=["state", "site"])
    for labels, count in pulse.pilots.items():
        pilots.add_metric(labels, count)
    yield pilots
