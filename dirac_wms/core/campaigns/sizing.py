"""Sizes the subjobs of a split by events from its probes, which are its first few, small subjobs.

A subjob's time, memory and output are each taken as a constant part and a part for each event. The upper
estimates keep a subjob within its limits, and the lower one says how small it can be at little overhead.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dirac_wms.core.campaigns.splitting import (
    SHARE_OF_LIMIT,
    TARGET_BYTES,
    TARGET_SECONDS,
    Block,
    subjob_count,
)
from dirac_wms.core.limits import MB, QUANTITY
from dirac_wms.core.pilot_sizes import USUAL_CORE_MEMORY_MB

# How a parent's MinorStatus begins while its probes run.
MEASURING = "Measuring"
_MOST_ROUNDS = 12
# A round has so many probes of one size, and one of a quarter of it.
_LARGE_PROBES = 3
_MOST_GROWTH, _LEAST_GROWTH = 32, 1.5
# A shorter run says more about a machine's passing load than about the program.
_TRUSTED_SECONDS = 10
# A probe's time is due to its events once it is so many times a smaller one's: on one machine, and on any
# two, whose speeds are taken to differ by less than that.
_RATIO_ON_ONE_MACHINE, _RATIO_ON_ANY = 3, 8
# How many times the events of the largest probe a subjob may have while its size is in doubt, and while
# only the memory that it needs is.
_CLOSE_REACH, _REACH_OF_MEMORY = 4, 16
# What a subjob costs beyond its program's run.
_HANDLING_SECONDS = 0.25
# The work that a subjob must have, in start-up times, to fill an idle slot, and to even out the slots' ends.
_WORTH_A_SLOT, _WORTH_A_WAVE, _WAVES = 4, 20, 4
# Nobody knows how many more pilots a batch queue would start. So many are tried, with this much work each.
_MORE_SLOTS, _WORTH_A_PILOT_SECONDS = 100, 300
_MEMORY_MARGIN, _MEMORY_STEP_MB = 1.25, 128
_SHARE = float(SHARE_OF_LIMIT)


class Probe(NamedTuple):
    """One that succeeded."""

    events: int
    seconds: float
    machine: str = ""
    memory_mb: float = 0
    sandbox_bytes: int = 0  # the largest of its output sandbox, unpacked, and its logs
    output_bytes: int = 0  # all of it


@dataclass(frozen=True, slots=True)
class Bounds:
    """0 is unknown, and bounds nothing."""

    target_seconds: int = TARGET_SECONDS
    limit_seconds: int = 0
    target_bytes: int = TARGET_BYTES
    sandbox_bytes: int = 0
    most_events: int = 0
    cores: int = 1
    memory_mb: int = 0  # that the user gave
    node_memory_mb: int = 0  # the most that a CE offers
    slots: int = 1  # that are there now
    has_more_slots: bool = False  # a batch queue could add some
    room: int = 0  # for more subjobs


class Decision(NamedTuple):
    blocks: tuple[Block, ...]  # another round of probes, or all the rest
    finding: str


class _Line(NamedTuple):
    base: float
    slope: float

    def at(self, events: int) -> float:
        return self.base + self.slope * events

    def most(self, wanted: float, limit: float = 0) -> float:
        """The events that stay within `wanted`.

        Where the constant part alone nearly takes that, small subjobs wouldn't help. The events then get
        half of what is left below the limit, or else as much again.
        """
        if not (wanted and self.slope):
            return math.inf
        room = wanted - self.base
        if room < wanted / 10:
            room = max(room, (limit - self.base) / 2 if limit > self.base else self.base)
        return room / self.slope


class _Times(NamedTuple):
    fast: _Line
    slow: tuple[_Line, ...]  # no subjob should take longer than the highest of them
    is_trusted: bool

    def longest(self, events: int) -> float:
        return max(line.at(events) for line in self.slow)


def _by_size(probes: Sequence[Probe], value: Callable[[Probe], float]) -> list[tuple[int, list[float]]]:
    found = defaultdict(list)
    for probe in probes:
        found[probe.events].append(value(probe))
    return sorted(found.items())


def _growth(probes: Sequence[Probe], value: Callable[[Probe], float]) -> _Line:
    """Through the two largest sizes, since what caches take grows only at first."""
    *smaller, (events, values) = _by_size(probes, value)
    before, values_before = smaller[-1] if smaller else (0, [0.0])
    slope = max(max(values) - max(values_before), 0) / (events - before)
    slope = min(slope, max(values) / events)
    return _Line(max(max(map(value, probes)) - slope * events, 0), slope)


def _times(probes: Sequence[Probe], least_seconds: float) -> _Times:
    sizes = _by_size(probes, lambda probe: probe.seconds)
    (fewest, of_fewest), (most, of_most) = sizes[0], sizes[-1]
    shortest, start = min(probe.seconds for probe in probes), 0.0
    if most > fewest:
        slope = (min(of_most) - min(of_fewest)) / (most - fewest)
        start = min(max(min(of_fewest) - slope * fewest, 0), shortest)
    fast = _Line(start, (min(of_most) - start) / most)
    each = max((probe.seconds - start) / probe.events for probe in probes if 4 * probe.events >= most)
    on_machine = defaultdict(list)
    for probe in probes:
        on_machine[probe.machine].append(probe)
    # A machine may have run only small probes. Its best run counts, since its first may have found it cold.
    ratios = (min(p.seconds / max(fast.at(p.events), 1) for p in some) for some in on_machine.values())
    slowness = min(max(1, *ratios), _RATIO_ON_ANY)
    rises = [
        probe.seconds >= _RATIO_ON_ONE_MACHINE * max(min(smaller), start)
        for probe in probes
        if probe.events == most
        and (smaller := [other.seconds for other in on_machine[probe.machine] if other.events < most])
    ]
    is_clear = all(rises) if rises else min(of_most) >= _RATIO_ON_ANY * shortest
    slow = _Line(start, each), _Line(slowness * start, slowness * fast.slope)
    return _Times(fast, slow, most > fewest and is_clear and min(of_most) >= least_seconds)


def _within_time(times: _Times, bounds: Bounds) -> float:
    limit = bounds.limit_seconds
    return min(min(line.most(bounds.target_seconds), line.most(_SHARE * limit, limit)) for line in times.slow)


def _within_memory(memory: _Line, bounds: Bounds) -> float:
    if bounds.memory_mb:
        return memory.most(bounds.memory_mb / _MEMORY_MARGIN, bounds.memory_mb)
    # More than a core's usual share would leave cores idle.
    usual = max(bounds.cores * USUAL_CORE_MEMORY_MB, 2 * memory.base) / _MEMORY_MARGIN - _MEMORY_STEP_MB
    node = bounds.node_memory_mb
    return min(memory.most(usual), memory.most(node / _MEMORY_MARGIN, node))


def _shared(times: _Times, left: int, bounds: Bounds) -> float:
    """The size at which idle slots share the rest, as far as that costs little."""

    def worth(seconds: float) -> float:
        return seconds / times.fast.slope if times.fast.slope else math.inf

    overhead, slots = times.fast.base + _HANDLING_SECONDS, max(bounds.slots, 1)
    least = worth(_WORTH_A_SLOT * overhead)
    size = max(left / slots, least)
    if slots > 1:
        size = min(size, max(left / slots / _WAVES, worth(_WORTH_A_WAVE * overhead)))
    if bounds.has_more_slots:
        size = min(size, max(left / _MORE_SLOTS, least, worth(_WORTH_A_PILOT_SECONDS)))
    return min(max(size, left / bounds.room if bounds.room else 1), left)


def decide(probes: Sequence[Probe], left: int, rounds: int, bounds: Bounds) -> Decision:
    """What to do with the `left` events that no subjob has, after so many rounds of probes."""
    largest, limit = max(probe.events for probe in probes), bounds.limit_seconds
    least_seconds = min(_TRUSTED_SECONDS, bounds.target_seconds / 8, limit / 8 or math.inf)
    times, memory = _times(probes, least_seconds), _growth(probes, lambda probe: probe.memory_mb)
    sandbox, output = _growth(probes, lambda p: p.sandbox_bytes), _growth(probes, lambda p: p.output_bytes)
    by_time = _within_time(times, bounds)
    by_space = min(
        _within_memory(memory, bounds),
        sandbox.most(_SHARE * bounds.sandbox_bytes, bounds.sandbox_bytes),
        output.most(bounds.target_bytes),
    )
    longest = max(max(probe.seconds for probe in probes if probe.events == largest), 1e-3)
    # Even if all of a probe's time was due to its events.
    sure = largest * (limit or 4 * max(bounds.target_seconds, longest)) / longest
    if not times.is_trusted:
        by_time = min(by_time, sure)
    safe = max(int(min(by_time, by_space, bounds.most_events or math.inf, left)), 1)
    size = min(safe, math.ceil(_shared(times, left, bounds)))

    if all(probe.events == largest for probe in probes):
        # One size can't tell a slow start from slow events, so a larger one is tried if it surely can be.
        is_settled, safe = False, max(safe, min(int(sure), 2 * largest, bounds.most_events or left))
        step = safe if size == safe else max(size, 2 * largest)
    elif times.is_trusted:
        is_steady = memory.at(size) <= _MEMORY_MARGIN * memory.at(largest) + _MEMORY_STEP_MB
        reach = _CLOSE_REACH if by_space < size + 1 else math.inf if is_steady else _REACH_OF_MEMORY
        is_settled = size <= reach * largest
        step = max(size // 3, 2 * largest)
    else:
        # Longer probes would lift a bound that only caution has set.
        is_cautious = min(by_time, by_space) < size + 1
        is_settled = size <= _CLOSE_REACH * largest and not is_cautious
        step = size if is_cautious else size // 2
    if not times.is_trusted:
        enough = max(1.5 * least_seconds, 1.25 * _RATIO_ON_ANY * times.fast.base)
        step = min(step, max(int(min(times.fast.most(enough), left)), 4 * largest))
    step = min(step, _MOST_GROWTH * largest, safe)
    small = max(step // 4, 1)
    goes_on = not is_settled and step >= _LEAST_GROWTH * largest and rounds < _MOST_ROUNDS

    def seconds(events: int) -> int:
        return math.ceil(min(times.longest(events), _SHARE * limit or QUANTITY))

    finding = _finding(times, memory, output, largest)
    if goes_on and left > small + _LARGE_PROBES * step:
        large = Block(_LARGE_PROBES * step, _LARGE_PROBES, rounds + 1, seconds(step))
        return Decision((Block(small, 1, rounds + 1, seconds(step)), large), finding)
    count = subjob_count(left, size)
    size = subjob_count(left, count)
    wanted_mb = (math.ceil(_MEMORY_MARGIN * memory.at(size) / _MEMORY_STEP_MB) + 1) * _MEMORY_STEP_MB
    memory_mb = min(max(wanted_mb, 2 * _MEMORY_STEP_MB), bounds.node_memory_mb or QUANTITY)
    is_asked_for = memory.at(size) and not bounds.memory_mb
    return Decision((Block(left, count, 0, seconds(size), memory_mb if is_asked_for else 0),), finding)


def _finding(times: _Times, memory: _Line, output: _Line, largest: int) -> str:
    fast, slowest = times.fast, max(line.slope for line in times.slow)
    if largest == 1:
        return f"1 event takes {_figure(fast.at(1))} s and {memory.at(1):,.0f} MB of memory"
    each = _figure(fast.slope) + f" to {_figure(slowest)}" * (slowest > 1.25 * fast.slope)
    parts = [f"{_figure(fast.base)} s to start", f"{each} s an event"]
    parts.append(f"{memory.at(largest):,.0f} MB of memory at {largest:,} events")
    if output.slope * largest >= MB / 100:
        parts.append(f"{_figure(output.slope / 1024)} kB of output an event")
    return ", ".join(parts)


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"
