"""The rule for stragglers and the time left, on campaigns whose every start and end is known."""

import heapq
import random
from statistics import median

import pytest

from dirac_wms.core.campaigns.run_lengths import Run
from dirac_wms.core.campaigns.stragglers import find_stragglers
from dirac_wms.core.campaigns.time_left import Pace, seconds_left


def runs(*seconds, **fields):
    return [Run(number, each, **fields) for number, each in enumerate(seconds)]


def late(succeeded, running, **options):
    return [(each.run.seconds, each.usual_seconds) for each in find_stragglers(succeeded, running, **options)]


class Campaign:
    """Slots that each take the next subjob as they come free, on eight nodes."""

    def __init__(self, subjobs, slots, length, seed=0):
        chance, self.jobs = random.Random(seed), []
        free = sorted((chance.uniform(0, 30), slot) for slot in range(slots))
        for index in range(subjobs):
            start, slot = free[0]
            node = 8 * slot // slots
            self.jobs.append((start, start + length(chance, index, node), node))
            heapq.heapreplace(free, (self.jobs[-1][1], slot))
        self.end = max(end for _, end, _ in self.jobs)

    def seen(self, now):
        succeeded, running = [], []
        for index, (start, end, node) in enumerate(self.jobs):
            if start <= now:
                run = Run(index, min(end, now) - start, start, place=node)
                (succeeded if end <= now else running).append(run)
        unstarted = len(self.jobs) - len(succeeded) - len(running)
        return succeeded, running, find_stragglers(succeeded, running, unstarted > 0), unstarted

    def at(self, now):
        """Its stragglers, and the estimate of its time left."""
        succeeded, running, found, unstarted = self.seen(now)
        pace = Pace(len(succeeded), now - self.jobs[0][0])
        return found, seconds_left(succeeded, running, found, unstarted, pace)

    def moments(self):
        return [self.end * step / 25 for step in range(1, 25)]

    def named(self):
        moments = (*range(60, 120, 5), *self.moments())
        return {each.run.job_id for now in moments for each in self.seen(now)[2]}

    def ratios(self):
        """Of the estimates to the truth."""
        return [left / (self.end - now) for now in self.moments() if (left := self.at(now)[1]) is not None]


def even(chance, index, node):
    return chance.uniform(540, 660)


def wide(chance, index, node):
    return 600 * chance.lognormvariate(0, 0.8)


def slow_node(chance, index, node):
    return even(chance, index, node) * (5 if node == 3 else 1)


def hung(chance, index, node):
    return 18_000 if index == 100 else even(chance, index, node)


def test_a_straggler_has_run_three_times_as_long_and_a_minute_longer():
    assert late(runs(*[100] * 12), runs(299, 301, 900)) == [(900, 100), (301, 100)]
    assert late(runs(*[2] * 12), runs(61, 62)) == [(62, 2)]
    assert late(runs(*[0] * 12), runs(59, 60)) == [(60, 0)]


def test_it_takes_five_siblings():
    assert late(runs(*[100] * 4), runs(9000)) == []
    assert late(runs(*[100] * 5), runs(9000)) == [(9000, 100)]


def test_more_work_may_take_longer_and_less_may_take_as_long():
    succeeded = runs(*[100] * 9, work=(2, 1000))
    assert late(succeeded, runs(1400, work=(10, 1000)) + runs(1400, work=(2, 5000))) == []
    assert late(succeeded, runs(1600, work=(10, 1000))) == [(1600, 500)]
    assert late(succeeded, runs(250, work=(1, 10))) == []


def test_only_its_own_kind_are_its_siblings():
    succeeded = runs(*[10] * 30, kind="skim") + runs(*[1000] * 5, kind="fit")
    running = runs(900, kind="skim") + runs(2000, kind="fit") + runs(9000, kind="plot")
    assert late(succeeded, running) == [(900, 10)]


def test_a_sample_counts_by_its_weights():
    assert late(runs(*[100] * 10), runs(*[400] * 10)) == []
    assert len(late(runs(*[100] * 10, weight=50), runs(*[400] * 10))) == 10


@pytest.mark.parametrize(
    ("subjobs", "slots", "length"),
    [
        (200, 32, even),
        (100, 100, lambda chance, index, node: 5 if index % 10 < 6 else even(chance, index, node)),
        (200, 32, lambda chance, index, node: 5 if index % 10 < 8 else even(chance, index, node)),
        (200, 8, lambda chance, index, node: 1 if index < 150 else even(chance, index, node)),
        (200, 8, lambda chance, index, node: even(chance, index, node) / (30 if node == 0 else 1)),
        (100, 8, lambda chance, index, node: (index + 1) ** 2),
    ],
    ids=["even", "most are quick", "quick ones among them", "quick ones first", "a fast node", "growing"],
)
def test_the_quick_ones_dont_make_stragglers_of_the_rest(subjobs, slots, length):
    assert Campaign(subjobs, slots, length).named() == set()


def test_of_widely_spread_lengths_only_the_extreme_are_named():
    campaign = Campaign(400, 32, wide)
    named = [campaign.jobs[index] for index in campaign.named()]
    assert len(named) <= 8 and all(end - start > 4 * 600 for start, end, _ in named)


def test_a_slow_nodes_subjobs_are_named_and_no_others():
    campaign = Campaign(200, 32, slow_node)
    assert campaign.named() == {index for index, (*_, node) in enumerate(campaign.jobs) if node == 3}


def test_hung_subjobs_are_named_when_they_have_taken_every_slot():
    campaign = Campaign(400, 4, lambda chance, index, node: 10**6 if index % 25 == 24 else 100)
    assert [each.run.job_id for each in campaign.at(20_000)[0]] == [24, 49, 74, 99]


@pytest.mark.parametrize(("length", "error"), [(even, 0.1), (wide, 0.6), (slow_node, 0.4)])
def test_the_estimate_is_near_the_truth(length, error):
    ratios = [ratio for seed in range(3) for ratio in Campaign(200, 32, length, seed).ratios()]
    assert median(abs(ratio - 1) for ratio in ratios) < error


def test_a_node_that_has_proved_slow_is_allowed_for_before_its_subjob_is_late():
    succeeded = runs(*[100] * 40, place="usual") + runs(500, place="slow")
    assert seconds_left(succeeded, runs(50, place="usual"), [], 0, Pace(41, 600)) == 50
    assert seconds_left(succeeded, runs(50, place="slow"), [], 0, Pace(41, 600)) == 450


@pytest.mark.parametrize("length", [slow_node, hung])
def test_a_campaign_is_never_nearly_done_while_it_has_a_straggler(length):
    campaign = Campaign(200, 32, length)
    held = [(found, left) for found, left in map(campaign.at, campaign.moments()) if found]
    assert held and all(left >= found[0].run.seconds / 2 for found, left in held)


def test_next_to_no_work_says_little_of_much():
    left = seconds_left(runs(*[2] * 9, work=(1,)), runs(100, work=(10**9,)), [], 0, Pace(9, 100))
    assert 50 <= left <= 200
