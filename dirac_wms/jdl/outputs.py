"""Finds the subjobs whose OutputData would share a logical name, so that each gets a subfolder."""

import re
from collections import Counter
from collections.abc import Sequence

from dirac_wms.jdl.expressions import Budget
from dirac_wms.jdl.fields import Field
from dirac_wms.jdl.job import Fields
from dirac_wms.jdl.placeholders import FIRST, Template, render, slots_of

_GLOB = re.compile(r"[*?\[]")


def _distinct(template: Template) -> bool:
    return any(slot.distinct for slot in slots_of(template))


def _shareable(data: Field) -> list[str]:
    """The names in OutputData that nothing sets apart from another job's."""
    names = (render(template, FIRST) for template in data.templates if not _distinct(template))
    return [name for name in names if name and not name.upper().startswith(("LFN:", "LF:"))]


def subjobs_share(fields: Fields) -> bool:
    path, data = fields.get("OutputPath"), fields.get("OutputData")
    return bool(path and data and not any(map(_distinct, path.templates)) and _shareable(data))


def nodes_share(nodes: Sequence[Fields], budget: Budget) -> list[bool]:
    """For each node, whether it is in a folder in which two nodes could write the same name."""
    folders: list[str] = []
    writers: dict[str, Counter[Field]] = {}
    for fields in nodes:
        path, data = fields.get("OutputPath"), fields.get("OutputData")
        folder = (path.get(FIRST) or "") if path and data and not path.slots else ""
        folders.append(folder and folder.rstrip("/") + "/")
        if data and folder:
            writers.setdefault(folders[-1], Counter())[data] += 1
    # Most nodes inherit one OutputData, so it is read once and not for each of them.
    names: dict[Field, set[str]] = {}
    crowded = set()
    for folder, counts in writers.items():
        if counts.total() > 1:
            names |= {data: set(_shareable(data)) for data in counts if data not in names}
            for data in counts:
                budget.spend(len(names[data]), data.entry.place)
            if _overlap([names[data] for data, times in counts.items() for _ in range(min(times, 2))]):
                crowded.add(folder)
    return [folder in crowded for folder in folders]


def _overlap(groups: list[set[str]]) -> bool:
    seen: set[str] = set()
    for group in groups:
        if not seen.isdisjoint(group) or any(map(_GLOB.search, group)):
            return True
        seen |= group
    return False
