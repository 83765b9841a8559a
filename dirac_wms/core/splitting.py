"""How events are divided among subjobs. Every rule gives each event to exactly one subjob."""

from fractions import Fraction
from typing import NamedTuple

TARGET_SECONDS = 3600
TARGET_BYTES = 2 * 1024**3
# CPUPerEvent is an estimate, and a pilot spends some of its time on start-up and transfers.
SHARE_OF_LIMIT = Fraction(3, 4)


class EventRange(NamedTuple):
    first: int  # from 0
    events: int


def subjob_count(events: int, per_subjob: int) -> int:
    """The fewest subjobs that hold `events` with at most `per_subjob` in each."""
    return -(-events // per_subjob)


def events_per_subjob(
    seconds_per_event: Fraction,
    bytes_per_event: Fraction = Fraction(0),
    target_seconds: int = TARGET_SECONDS,
    target_bytes: int = TARGET_BYTES,
    limit_seconds: int = 0,
) -> int:
    """The most events that stay within both targets and well within the limit, but at least one.

    A size or a limit of 0 is unknown, and bounds nothing.
    """
    seconds = Fraction(target_seconds)
    if limit_seconds > 0:
        seconds = min(seconds, limit_seconds * SHARE_OF_LIMIT)
    most = seconds // seconds_per_event
    if bytes_per_event:
        most = min(most, target_bytes // bytes_per_event)
    return max(1, most)


def even_range(events: int, count: int, index: int) -> EventRange:
    """One of `count` consecutive ranges whose sizes differ by at most one, the longer ones first."""
    size, longer = divmod(events, count)
    return EventRange(index * size + min(index, longer), size + (index < longer))


def fixed_range(events: int, per_subjob: int, index: int) -> EventRange:
    """One of the consecutive ranges of `per_subjob` events. Only the last may be shorter."""
    first = index * per_subjob
    return EventRange(first, min(per_subjob, events - first))
