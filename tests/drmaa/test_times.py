from datetime import datetime

import pytest

from dirac_wms.drmaa import times


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("12:00 +00:00", "2026-12-31T12:00Z"),
        ("11:59:59 +00:00", "2027-01-01T11:59:59Z"),
        ("04:30 -08:00", "2026-12-31T12:30Z"),
        ("00:30 +13:00", "2027-01-01T11:30Z"),
        ("30 10:00 +00:00", "2027-01-30T10:00Z"),
        ("02/29 10:00 +00:00", "2028-02-29T10:00Z"),
        ("27/3/4 5:06:07 +01:00", "2027-03-04T04:06:07Z"),
        ("2002/09/03 16:47:27 -07:00", "2002-09-03T23:47:27Z"),
        ("2027/01/01 23:59:60 +00:00", "2027-01-02T00:00Z"),
        ("2027/07/01 10:00", "2027-07-01T10:00"),
    ],
)
def test_what_a_timestamp_leaves_out_is_the_next_that_fits(written, meant):
    assert times.moment("t", written, seconds("2026-12-31T12:00:00.5Z")) == seconds(meant)


@pytest.mark.parametrize(
    ("written", "meant"), [(90, 90), (1.5, 2), ("90", 90), ("2:3", 123), ("1:0:1", 3601)]
)
def test_a_limit_is_seconds_or_a_clocks_reading(written, meant):
    assert times.limit_seconds("t", written) == meant
