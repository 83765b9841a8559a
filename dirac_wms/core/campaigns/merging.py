"""Where a parent's subjobs and merge jobs lie among its positions, and which merge takes which."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple


class MergeTree:
    """Positions run through the subjobs and then each level of merges, so the final merge is the last.

    Every position but the last is an input of exactly one merge, and a merge's inputs are in order.
    """

    def __init__(self, leaves: int, fan_in: int, first_leaf: int = 0, first_merge: int = 0) -> None:
        """A `fan_in` of 0 is one merge of everything. By default the merges follow the subjobs directly."""
        self._fan_in = fan_in or leaves
        self._levels = [range(first_leaf, first_leaf + leaves)]
        start = first_merge or self._levels[0].stop
        while len(self._levels) == 1 or len(self._levels[-1]) > 1:
            self._levels.append(range(start, start := start - (-len(self._levels[-1]) // self._fan_in)))
        self.merges = range(self._levels[1].start, start)
        self.total = leaves + len(self.merges)

    def inputs(self, position: int, first_leaf: int = 0) -> range:
        """Without those that lie wholly before the subjob with the index `first_leaf` in this tree."""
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


class Block(NamedTuple):
    """The positions of one value of a combined split, or of one node. Any other campaign is one block."""

    number: int
    leaves: range
    merges: range  # the final one is the last
    tree: MergeTree | None

    @property
    def results(self) -> range:
        """The jobs that must succeed: its final merge, or else all its subjobs."""
        return self.merges[-1:] or self.leaves

    def local(self, position: int) -> int:
        """The position that this job would have if the block were a campaign of its own."""
        is_leaf = position in self.leaves
        return position - self.leaves.start if is_leaf else len(self.leaves) + self.merges.index(position)


class Layout:
    """The subjobs of each block in turn, and after them all the merges of each block in turn."""

    def __init__(self, sizes: Sequence[tuple[int, int | None]]) -> None:
        """For each block its number of subjobs, and its fan-in, which is None if it has no merge."""
        self.text = ",".join(f"{leaves}:{'' if fan_in is None else fan_in}" for leaves, fan_in in sizes)
        self._starts = list(accumulate((leaves for leaves, _ in sizes), initial=0))
        self.leaf_count = self.total = self._starts.pop()
        self.blocks: list[Block] = []
        for number, (start, (leaves, fan_in)) in enumerate(zip(self._starts, sizes, strict=True)):
            tree = None if fan_in is None else MergeTree(leaves, fan_in, start, self.total)
            merges = tree.merges if tree else range(self.total, self.total)
            self.blocks.append(Block(number, range(start, start + leaves), merges, tree))
            self.total = merges.stop
        self._merge_starts = [block.merges.start for block in self.blocks]
        self.final_merges = [block.merges[-1] for block in self.blocks if block.merges]

    @staticmethod
    @lru_cache(maxsize=256)
    def read(text: str) -> "Layout":
        pairs = (block.split(":") for block in text.split(","))
        return Layout([(int(leaves), int(fan_in) if fan_in else None) for leaves, fan_in in pairs])

    @staticmethod
    def of_one(leaves: int, fan_in: int | None) -> "Layout":
        return Layout.read(f"{leaves}:{'' if fan_in is None else fan_in}")

    def block(self, position: int) -> Block:
        """Of a subjob or a merge."""
        starts = self._starts if position < self.leaf_count else self._merge_starts
        return self.blocks[bisect_right(starts, position) - 1]

    def is_final_merge(self, position: int) -> bool:
        return position in self.block(position).merges[-1:]

    def inputs(self, position: int, first_leaf: int = 0) -> range:
        """Of a merge. `first_leaf` counts from the start of its block."""
        tree = self.block(position).tree
        return tree.inputs(position, first_leaf) if tree else range(0)

    def leaves(self, position: int) -> range:
        """The subjobs under a merge, or a subjob itself."""
        tree = self.block(position).tree
        return tree.leaves(position) if tree else range(position, position + 1)

    def merges_above(self, position: int) -> Iterator[int]:
        tree = self.block(position).tree
        return tree.merges_above(position) if tree else iter(())
