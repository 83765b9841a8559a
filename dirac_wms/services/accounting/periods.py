"""The period of a report, as people write it, and its hours, days and months. Everything is in UTC."""

import math
import re
from datetime import UTC, datetime
from typing import NamedTuple

from dirac_wms.core.errors import BadInput

HOUR, DAY = 3600, 86400
# A month is added up from its days.
STEPS = {"hour": HOUR, "day": DAY, "month": DAY}
_FORMATS = {"hour": "%Y-%m-%dT%H:00Z", "day": "%Y-%m-%d", "month": "%Y-%m"}
_AGO_SECONDS = {"s": 1, "m": 60, "h": HOUR, "d": DAY, "w": 7 * DAY, "y": 365 * DAY}
_DEFAULT_SECONDS = 30 * DAY
_LATEST = datetime(9000, 1, 1, tzinfo=UTC).timestamp()


class Period(NamedTuple):
    """From `since` up to, but without, `until`."""

    since: float
    until: float

    def whole(self, step: int) -> "Period":
        """The whole steps inside it. If there are none, an empty period at its end."""
        inner = Period(math.ceil(self.since / step) * step, self.until // step * step)
        return inner if inner.since < inner.until else Period(self.until, self.until)

    def around(self, inner: "Period") -> list["Period"]:
        parts = Period(self.since, inner.since), Period(inner.until, self.until)
        return [part for part in parts if part.since < part.until]


def parse_period(since: str, until: str, now: float) -> Period:
    # An open end takes in what happens at this very moment.
    end = parse_time("until", until, now) if until.strip() else math.floor(now) + 1
    start = parse_time("since", since, now) if since.strip() else max(0, end - _DEFAULT_SECONDS)
    if start >= end:
        raise BadInput(
            f"the period is empty: since ({since or '1970'}) is not before until ({until or 'now'})"
        )
    return Period(start, end)


def parse_time(what: str, text: str, now: float) -> float:
    word = text.strip().lower()
    if word in ("today", "yesterday"):
        return (now // DAY - (word == "yesterday")) * DAY
    if word == "now":
        return math.floor(now) + 1
    if ago := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([smhdwy])", word):
        return max(0, math.floor(now - float(ago[1]) * _AGO_SECONDS[ago[2]]))
    if re.fullmatch(r"[0-9]{4}(-[0-9]{2})?", word):
        word = f"{word}-01-01"[:10]
    try:
        moment = datetime.fromisoformat(word.upper())
    except ValueError as error:
        cause = (
            "write it like 2026-12, 2026-12-19, 2026-12-19T09:41 or 7d" if "format" in str(error) else error
        )
        raise BadInput(f"{what} {text[:60]!r} is not a date: {cause}") from None
    seconds = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    if not 0 <= seconds <= _LATEST:
        raise BadInput(f"{what} {text[:60]!r} is not between the years 1970 and 9000")
    return seconds


def time_label(unit: str, seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime(_FORMATS[unit])
