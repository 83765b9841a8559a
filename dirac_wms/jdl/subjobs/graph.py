"""The order among a DAG's nodes."""

from collections.abc import Iterable, Mapping, Sequence

from dirac_wms.jdl import values
from dirac_wms.jdl.classads.expressions import Budget
from dirac_wms.jdl.fields import wrong
from dirac_wms.jdl.subjobs.nodes import Member
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.source import Invalid, Place, brief

Edge = tuple[int, int]
_MOST_NAMED = 20


def edges(
    nodes: Sequence[Member], dependencies: Iterable[tree.Entry], index_of: Mapping[str, int], budget: Budget
) -> tuple[Edge, ...]:
    """Each (before, after) once and sorted, whether declared or implied by an input. Refuses a cycle."""
    places: dict[Edge, Place] = {}
    for entry in dependencies:
        try:
            for sides in _pairs(entry.value):
                before, after = ([_index(name, index_of) for name in values.flat(side)] for side in sides)
                budget.spend(len(before) * len(after), entry.place)
                places |= {(first, second): entry.place for first in before for second in after}
        except Invalid as cause:
            raise wrong(entry, cause) from None
    for index, member in enumerate(nodes):
        for output in member.inputs:
            places.setdefault((output.node, index), member.entries["InputSandbox"].place)
    if cycle := _cycle(len(nodes), places):
        shown = [nodes[index].name for index in cycle]
        if len(shown) > _MOST_NAMED:
            shown[_MOST_NAMED - 2 : -2] = ["..."]
        raise places[cycle[0], cycle[1]].error(
            f"the nodes wait for each other in a cycle: {' -> '.join(shown)}"
        )
    return tuple(sorted(places))


def _pairs(node: tree.Node) -> list[tuple[tree.Node, ...]]:
    if node == tree.Text(""):
        return []
    items = node.items if isinstance(node, tree.List) else (node,)
    if items and not isinstance(items[0], tree.List):
        items = (node,)
    pairs: list[tuple[tree.Node, ...]] = []
    for item in items:
        if not (isinstance(item, tree.List) and len(item.items) == 2):
            raise Invalid(f"expected a pair {{before, after}}, but found {brief(tree.show(item))}")
        pairs.append(item.items)
    return pairs


def _index(node: tree.Node, index_of: Mapping[str, int]) -> int:
    name = values.written(node)
    if name.lower() not in index_of:
        raise Invalid(f"there is no node named {brief(name)}")
    return index_of[name.lower()]


def _cycle(count: int, pairs: Iterable[Edge]) -> list[int]:
    """A cycle from its earliest node back to that node, or nothing."""
    later: list[list[int]] = [[] for _ in range(count)]
    waits = [0] * count
    for before, after in pairs:
        later[before].append(after)
        waits[after] += 1
    free = [index for index in range(count) if not waits[index]]
    while free:
        for after in later[free.pop()]:
            waits[after] -= 1
            if not waits[after]:
                free.append(after)
    # Each node that still waits does so for another such node, so going backwards must come round.
    earlier = {after: before for before in range(count) if waits[before] for after in later[before]}
    if not earlier:
        return []
    seen: dict[int, int] = {}
    index = min(earlier)
    while index not in seen:
        seen[index] = len(seen)
        index = earlier[index]
    cycle = list(seen)[seen[index] :][::-1]
    start = cycle.index(min(cycle))
    return cycle[start:] + cycle[: start + 1]
