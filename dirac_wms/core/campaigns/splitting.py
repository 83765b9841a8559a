"""How events are divided among subjobs. Every rule gives each event to exactly one subjob."""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

TARGET_SECONDS = 3600
TARGET_BYTES = 2 * 1024**3
# CPUPerEvent is an estimate, and a pilot spends some of its time on start-up and transfers.
SHARE_OF_LIMIT = Fraction(3, 4)
# The subjobs that a split starts with if it is to be measured. Each has one event, since nothing is known.
FIRST_PROBES = 3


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


@dataclass(frozen=True, slots=True)
class Block:
    """Consecutive events, divided evenly among subjobs that ask for the same."""

    events: int
    count: int
    probe_round: int = 0  # from 1; 0 for the subjobs that were sized from the probes
    seconds: int = 0  # that a pilot must have left; 0 is unknown, here and in the next
    memory_mb: int = 0


@dataclass(frozen=True, slots=True)
class Cut:
    """The ranges of a split that is sized by measurement. It only ever gains blocks."""

    blocks: tuple[Block, ...]
    seeds: dict[int, int] = field(default_factory=dict)  # by index, where the usual one was taken

    @classmethod
    def first(cls, events: int) -> "Cut":
        probes = min(events, FIRST_PROBES)
        return cls((Block(probes, probes, 1),))

    @property
    def count(self) -> int:
        return sum(block.count for block in self.blocks)

    @property
    def events(self) -> int:
        return sum(block.events for block in self.blocks)

    @property
    def probes(self) -> int:
        return sum(block.count for block in self.blocks if block.probe_round)

    def find(self, index: int) -> tuple[Block, EventRange]:
        first, rest = 0, index
        for block in self.blocks:
            if rest < block.count:
                within = even_range(block.events, block.count, rest)
                return block, EventRange(first + within.first, within.events)
            first, rest = first + block.events, rest - block.count
        raise IndexError(f"subjob {index} has no events yet")

    def range_of(self, index: int) -> EventRange:
        return self.find(index)[1]


@dataclass(frozen=True, slots=True)
class Extension:
    """Where a campaign that extends a sample lies in it. It overrules the JDL's FirstEvent and NbEvents."""

    earlier: tuple[int, ...]  # the parents of the parts before it, in order
    first_event: int
    events: int
    first_index: int
    seeds: dict[int, int] = field(default_factory=dict)  # as in a Cut
