"""The tree of merge jobs over a parent's subjobs."""

from collections.abc import Iterator


class MergeTree:
    """Positions run through the subjobs and then each level of merges, so the final merge is the last.

    Every position but the last is an input of exactly one merge, and a merge's inputs are in order.
    """

    def __init__(self, leaves: int, fan_in: int) -> None:
        """A `fan_in` of 0 is one merge of everything."""
        self._fan_in = fan_in or leaves
        self._levels = [range(leaves)]
        while len(self._levels) == 1 or len(self._levels[-1]) > 1:
            below = self._levels[-1]
            self._levels.append(range(below.stop, below.stop - (-len(below) // self._fan_in)))
        self.total = self._levels[-1].stop

    def inputs(self, position: int, first_leaf: int = 0) -> range:
        """Without those that lie wholly before `first_leaf`."""
        level = self._level(position)
        start = self._levels[level].index(position) * self._fan_in
        return self._levels[level - 1][
            max(start, first_leaf // self._fan_in ** (level - 1)) : start + self._fan_in
        ]

    def leaves(self, position: int) -> range:
        """The subjobs under a merge, or a subjob itself."""
        level = self._level(position)
        width = self._fan_in**level
        start = self._levels[level].index(position) * width
        return self._levels[0][start : start + width]

    def merges_above(self, position: int) -> Iterator[int]:
        for level in range(self._level(position), len(self._levels) - 1):
            position = self._levels[level + 1][self._levels[level].index(position) // self._fan_in]
            yield position

    def _level(self, position: int) -> int:
        return next(level for level, positions in enumerate(self._levels) if position in positions)
