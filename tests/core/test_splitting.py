from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dirac_wms.core.campaigns.splitting import even_range, events_per_subjob, fixed_range, subjob_count


def assert_partition(ranges, events):
    end = 0
    for first, size in ranges:
        assert (first, size > 0) == (end, True)
        end += size
    assert end == events


@given(st.integers(1, 10**15), st.integers(1, 200))
def test_even_ranges_partition_the_events(events, count):
    count = min(count, events)
    ranges = [even_range(events, count, index) for index in range(count)]
    assert_partition(ranges, events)
    assert max(one.events for one in ranges) - min(one.events for one in ranges) <= 1


@given(st.integers(1, 2000), st.integers(1, 3000))
def test_fixed_ranges_partition_the_events(events, size):
    ranges = [fixed_range(events, size, index) for index in range(subjob_count(events, size))]
    assert_partition(ranges, events)
    assert all(one.events == size for one in ranges[:-1])


@given(st.integers(1, 10**15), st.integers(1, 10**9))
def test_the_count_is_the_fewest_that_stay_within_the_size(events, most):
    count = subjob_count(events, most)
    assert even_range(events, count, 0).events <= most
    assert count == 1 or even_range(events, count - 1, 0).events > most


@pytest.mark.parametrize(
    ("seconds", "size", "limit", "expected"),
    [
        (360, 0, 0, 10),
        (Fraction("0.1"), 0, 0, 36000),
        (1, 2**30, 0, 2),
        (360, 0, 86400, 10),
        (360, 0, 3600, 7),
        (7200, 0, 0, 1),
        (1, 2**40, 0, 1),
    ],
)
def test_the_tightest_bound_sets_the_size(seconds, size, limit, expected):
    assert events_per_subjob(Fraction(seconds), Fraction(size), limit_seconds=limit) == expected
