"""The rules of sizing, against programs whose true costs the test knows."""

import math
import random
from dataclasses import dataclass, field

import pytest

from dirac_wms.core.campaigns.sizing import Bounds, Probe, decide
from dirac_wms.core.campaigns.splitting import Cut
from dirac_wms.core.limits import MB


@dataclass
class Trial:
    """Probes run on machines that are drawn at random, with 3% of noise."""

    events: int
    start: float
    each: float
    memory: object = lambda n: 50
    output: object = lambda n: 0
    speeds: tuple = (1,)
    hosts_recur: bool = True
    seed: int = 1
    probes: list = field(default_factory=list)

    def sized(self, **bounds):
        dice, blocks, self.rounds, left = (
            random.Random(self.seed),
            Cut.first(self.events).blocks,
            0,
            self.events,
        )
        while left := left - sum(block.events for block in blocks):
            for block in blocks:
                self.probes += (self._run(block.events // block.count, dice) for _ in range(block.count))
            self.rounds += 1
            blocks = decide(self.probes, left, self.rounds, Bounds(**bounds)).blocks
        (self.rest,) = blocks
        assert not self.rest.probe_round
        self.size = math.ceil(self.rest.events / self.rest.count)
        self.seconds = max(self.speeds) * (self.start + self.each * self.size)
        return self

    def _run(self, events, dice):
        slowness = dice.choice(self.speeds)
        seconds = slowness * (self.start + self.each * events) * dice.uniform(1, 1.03)
        machine = str(slowness if self.hosts_recur else dice.random())
        memory_mb = self.memory(events) * dice.uniform(1, 1.01)
        return Probe(events, seconds, machine, memory_mb, self.output(events), self.output(events))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("start", "each"), [(0.05, 1e-6), (0.05, 1e-3), (2, 0.1), (60, 1e-3), (60, 5), (600, 1e-3), (5, 600)]
)
def test_subjobs_come_close_to_the_target_whatever_the_start_costs(start, each, seed):
    trial = Trial(int(10_000 * 3600 / each), start, each, seed=seed).sized(slots=8)
    assert 0.5 * 3600 < trial.seconds <= 3600
    assert trial.seconds <= trial.rest.seconds <= 3600
    assert trial.rounds <= 8


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("hosts_recur", [True, False])
def test_a_subjob_fits_the_slowest_machine_and_a_slow_start_is_not_taken_for_slow_events(seed, hosts_recur):
    trial = Trial(10**10, 20, 0.01, speeds=(1, 4), hosts_recur=hosts_recur, seed=seed).sized(
        limit_seconds=4000
    )
    assert 600 < trial.seconds < 4000


@pytest.mark.parametrize(("start", "each"), [(0.1, 0.01), (2, 0.01), (1, 6), (9, 0.01), (0, 9)])
def test_neither_a_probe_nor_a_subjob_passes_a_limit(start, each):
    trial = Trial(50_000, start, each).sized(limit_seconds=10)
    assert max(probe.seconds for probe in trial.probes) <= 10 and trial.seconds <= 10
    assert trial.rest.seconds <= 8


def test_idle_slots_share_work_that_would_fit_one_subjob():
    trial = Trial(30_000, 1, 0.1).sized(slots=64)
    assert trial.rest.count >= 64 and trial.seconds >= 5 * trial.start
    assert Trial(30_000, 1, 0.1).sized(slots=1).rest.count == 1
    assert 250 < Trial(30_000, 1, 0.1).sized(slots=1, has_more_slots=True).seconds < 350


@pytest.mark.parametrize(("start", "each"), [(60, 1e-3), (0.05, 1e-6)])
def test_idle_slots_get_no_subjobs_that_would_do_little_but_start(start, each):
    assert Trial(10_000, start, each).sized(slots=1000).rest.count <= 2


@pytest.mark.parametrize(
    "memory", [lambda n: 3000, lambda n: 100 + n / 20, lambda n: 100 + min(n, 500), lambda n: 500 + n / 1000]
)
def test_the_memory_asked_for_is_enough_and_not_far_more(memory):
    trial = Trial(10**8, 1, 0.01, memory).sized()
    assert memory(trial.size) < trial.rest.memory_mb < 2.5 * memory(trial.size)
    assert trial.rest.memory_mb <= max(2048, 2 * memory(1)) and trial.seconds > 200


@pytest.mark.parametrize("bound", ["memory_mb", "node_memory_mb"])
def test_memory_that_grows_keeps_within_what_is_given_or_can_be_had(bound):
    trial = Trial(10**7, 1, 0.01, lambda n: 100 + n / 20).sized(**{bound: 500})
    assert 300 < trial.memory(trial.size) < 500 and max(probe.memory_mb for probe in trial.probes) < 500
    assert trial.rest.memory_mb == (500 if bound == "node_memory_mb" else 0)


def test_output_keeps_within_the_sandbox_limit_and_the_target():
    def output(n):
        return 10_000 + 50_000 * n

    assert (
        50 * MB < output(Trial(10**7, 1, 1e-3, output=output).sized(sandbox_bytes=100 * MB).size) <= 75 * MB
    )
    assert 15 * MB < output(Trial(10**7, 1, 1e-3, output=output).sized(target_bytes=20 * MB).size) <= 20 * MB


def test_what_smaller_subjobs_would_not_lessen_does_not_make_them_small():
    trial = Trial(10**7, 1, 0.01, lambda n: 3000, lambda n: 900 * MB)
    assert trial.sized(sandbox_bytes=1024 * MB, target_bytes=100 * MB, memory_mb=2000).seconds > 1800
