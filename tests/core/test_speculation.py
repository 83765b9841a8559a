"""Which running subjobs are worth a second attempt."""

import random

import pytest

from dirac_wms.core.campaigns.run_lengths import Run
from dirac_wms.core.campaigns.speculation import outlook

USUAL = [Run(100 + n, 100, place="sound") for n in range(20)]
ON_SLOW = [Run(200 + n, 500, place="slow") for n in range(2)]


def gain(run, succeeded=USUAL, cut_short=(), saved=0.0):
    return outlook(succeeded, [run], cut_short, {run.job_id: saved}).prospects[run.job_id].gain_seconds


@pytest.mark.parametrize(
    ("seconds", "place", "saved", "expected"),
    [
        (10, "sound", 0, 0),
        (140, "sound", 0, 0),
        (160, "sound", 0, 60),
        (160, "unknown", 0, 60),
        (10, "slow", 0, 390),
        (400, "slow", 0, 0),
        (400, "slow", 400, 80),
        (540, "slow", 0, 0),
        (560, "slow", 0, 460),
    ],
)
def test_the_gain_goes_by_the_node_and_by_what_is_saved(seconds, place, saved, expected):
    assert gain(Run(1, seconds, place=place), USUAL + ON_SLOW, saved=saved) == pytest.approx(expected)


def test_a_node_on_which_nothing_ends_is_slow_by_two_attempts_but_a_sound_one_is_not():
    lost = [Run(n, 300, place=place) for n in (2, 3) for place in ("new", "sound")]
    assert gain(Run(1, 10, place="new"), cut_short=lost)
    assert not gain(Run(1, 10, place="new"), cut_short=lost[:1])
    assert not gain(Run(1, 10, place="sound"), cut_short=lost)


def test_more_work_other_work_and_lengths_that_siblings_have_had_are_not_overdue():
    succeeded = [run._replace(work=(10,)) for run in USUAL]
    assert not gain(Run(1, 400, work=(40,)), succeeded) and gain(Run(1, 400, work=(10,)), succeeded)
    assert outlook(USUAL, [Run(1, 900, kind="other")]).prospects == {}
    assert not gain(Run(1, 800), USUAL * 3 + [Run(n, 900, place="sound") for n in (2, 3, 4)])


def test_nothing_is_judged_by_the_few_quickest_or_for_a_moments_gain():
    assert outlook(USUAL[:2], [Run(n, 900) for n in range(9)]).prospects == {}
    assert not gain(Run(1, 1.5), [run._replace(seconds=0.1) for run in USUAL])


@pytest.mark.parametrize("spread", [0.1, 0.5, 1])
def test_lengths_that_vary_by_nature_call_for_few(spread):
    chance = random.Random(1)
    lengths = [100 * chance.lognormvariate(0, spread) for _ in range(300)]
    runs = [Run(n, seconds, place=n % 8) for n, seconds in enumerate(lengths)]
    chosen = set()
    for now in range(50, int(max(lengths)), 25):
        ended = [run for run in runs if run.seconds <= now]
        seen = outlook(ended, [run._replace(seconds=now) for run in runs if run.seconds > now])
        chosen |= {job for job, prospect in seen.prospects.items() if prospect.gain_seconds}
    assert len(chosen) <= 0.05 * len(runs)
