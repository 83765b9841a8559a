"""Bounds from their text alone what expressions cost to evaluate, in characters with references expanded."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

from dirac_wms.core.errors import JdlError
from dirac_wms.jdl.classads.expressions import FUNCTIONS, growth, reference_of
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.parser import parse_expression

# The functions that are left take time in proportion to their arguments' size, or to its square with a small
# factor. At this size that is under a millisecond or two.
SMALL = 6000
_BOUNDED = frozenset(name for name in FUNCTIONS if "regexp" not in name)
_MOST_DEPTH = 20

Texts = Mapping[str, str]  # one side's attributes, by their names in lower case
_Read = tuple[bool, str]  # whether it asks for the other side, and the name


def is_small(own: Texts, other: Texts, texts: Iterable[str]) -> bool:
    """Whether these expressions of one side are sure to be cheap, whichever attributes they reach."""
    sides = (own, other)
    known: dict[tuple[int, str], float] = {}

    def expanded(text: str, side: int, depth: int) -> float:
        if len(text) > SMALL or depth > _MOST_DEPTH:
            return math.inf
        size, reads = _measure(text)
        for (is_foreign, name), times in reads:
            holder = side ^ is_foreign
            holder ^= name not in sides[holder]
            if name in sides[holder]:
                if (key := (holder, name)) not in known:
                    known[key] = math.inf  # should it lead back to itself
                    known[key] = expanded(sides[holder][name], holder, depth + 1)
                size += times * known[key]
        return size

    return sum(expanded(text, 0, 0) for text in texts) <= SMALL


@lru_cache(maxsize=20_000)
def _measure(text: str) -> tuple[float, tuple[tuple[_Read, int], ...]]:
    """Its own size, and how many times the size of each attribute that it reads counts."""
    try:
        stack = [(parse_expression(text), 1)]
    except JdlError:
        return math.inf, ()
    size, reads = 0, Counter[_Read]()
    while stack:
        node, times = stack.pop()
        size += times * (len(node.value) + 2 if isinstance(node, tree.Text) else 4)
        if isinstance(node, tree.Record) or (
            isinstance(node, tree.Call) and node.name.lower() not in _BOUNDED
        ):
            return math.inf, ()
        if reference := reference_of(node):
            reads[reference[0] in ("other", "target"), reference[1].lower()] += times
        else:
            stack += ((child, times * growth(node)) for child in tree.children(node))
    return size, tuple(reads.items())
