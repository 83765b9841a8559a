"""Many names and patterns, indexed so that a name is compared only with the few that could match it."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from dirac_wms.core import logical_names
from dirac_wms.services.common.steps import Steps

# A pattern is filed under this many consecutive characters that each of its matches must have.
_KEY_LENGTH = 4
# So few are quicker to try than to look up.
_FEW = 8
_NOT_LITERAL = re.compile(r"/?\*\*/?|\[!?+[^/][^]/]*\]|[*?]")
LAST = "\U0010ffff"


def clean_all(written: Iterable[str]) -> Steps[list[str]]:
    cleaned = []
    for item in written:
        cleaned.append(logical_names.clean(item, patterns=True))
        yield 2
    return cleaned


class PatternRange:
    """The patterns whose matches all begin with `start`, so that one scan serves them."""

    def __init__(self, start: str) -> None:
        self.start = start
        self.end: str | None = None  # what all their matches end with
        self.tests: dict[str, Callable[[str], object]] = {}
        self._by_key: dict[str, list[str]] = defaultdict(list)
        self._keyless: list[str] = []

    def add(self, pattern: str) -> None:
        self.tests[pattern] = logical_names.matcher(pattern)
        end = logical_names.fixed_end(pattern)
        while self.end is not None and not self.end.endswith(end):
            end = end[1:]
        self.end = end
        keys = [key for text in _NOT_LITERAL.split(pattern[len(self.start) :]) for key in _keys(text)]
        rarest = min(keys, key=lambda key: len(self._by_key.get(key, ())), default="")
        (self._by_key[rarest] if rarest else self._keyless).append(pattern)

    def candidates(self, name: str) -> Iterable[str]:
        if len(self.tests) <= _FEW:
            return self.tests
        keys = self._by_key.keys() & _keys(name[len(self.start) :])
        return [*self._keyless, *(pattern for key in keys for pattern in self._by_key[key])]


def _keys(text: str) -> Iterator[str]:
    return (text[at : at + _KEY_LENGTH] for at in range(len(text) - _KEY_LENGTH + 1))


class PatternSet:
    def __init__(self, names: Sequence[str], ranges: Sequence[PatternRange]) -> None:
        """Both are in order. No range starts with another's start."""
        self.names = names
        self.ranges = ranges
        self._starts = [each.start for each in ranges]

    @classmethod
    def of(cls, written: Iterable[str]) -> Steps["PatternSet"]:
        names, by_start = [], defaultdict(list)
        for item in dict.fromkeys(written):
            if logical_names.is_pattern(item):
                by_start[logical_names.fixed_start(item)].append(item)
            else:
                names.append(item)
            yield 1
        ranges: list[PatternRange] = []
        for start in sorted(by_start):
            if not (ranges and start.startswith(ranges[-1].start)):
                ranges.append(PatternRange(start))
            for pattern in by_start[start]:
                ranges[-1].add(pattern)
                yield 20 + 2 * len(pattern)
        return cls(sorted(names), ranges)

    def overlapping(self, other: str) -> Steps[list[str]]:
        """Those that match this name, or could share a match with this pattern."""
        found = []
        if not logical_names.is_pattern(other):
            at = bisect_left(self.names, other)
            found += [other] * (other in self.names[at : at + 1])
            cost = 2
            for each in self._range_around(other):
                for pattern in each.candidates(other):
                    if each.tests[pattern](other):
                        found.append(pattern)
                    if (cost := cost + 1 + len(pattern) * len(other) // 2000) > 100:
                        yield cost
                        cost = 0
            yield cost
            return found
        start = logical_names.fixed_start(other)
        names = self.names[bisect_left(self.names, start) : bisect_left(self.names, start + LAST)]
        ranges = self.ranges[bisect_right(self._starts, start) : bisect_left(self._starts, start + LAST)]
        for some in (names, *(each.tests for each in (*self._range_around(start), *ranges))):
            for item in some:
                if logical_names.overlap(other, item):
                    found.append(item)
                yield 5 + len(item) * len(other) // 100
        return found

    def _range_around(self, name: str) -> Sequence[PatternRange]:
        at = bisect_right(self._starts, name)
        return self.ranges[at - 1 : at] if at and name.startswith(self._starts[at - 1]) else ()
