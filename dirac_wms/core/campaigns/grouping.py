"""How input files are divided among subjobs. Each file goes to exactly one."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class InputFile(NamedTuple):
    name: str
    size: int | None  # None until the file exists
    elements: frozenset[str]  # where its replicas are


def group_files(
    files: Sequence[InputFile], most_files: int, most_bytes: int, consecutive: bool = False
) -> list[list[str]]:
    """The files of a group are on one storage element, and in their given order. A bound of 0 is none.

    A file that doesn't exist yet stays with its neighbour, and counts as a full job's bytes. With
    `consecutive`, the groups one after another give the files in their given order, as a merge needs.
    """
    return [group for group, _ in filled_groups(files, most_files, most_bytes, consecutive)]


def filled_groups(
    files: Sequence[InputFile], most_files: int, most_bytes: int, consecutive: bool = False
) -> list[tuple[list[str], bool]]:
    """As `group_files`, each with whether it is full: it has reached a bound, or the next file didn't fit."""
    groups: list[list[str]] = []
    filling: dict[str, tuple[list[str], int]] = {}
    for file, element in zip(files, _homes(files), strict=True):
        size = most_bytes if file.size is None else file.size
        group, filled = filling.get(element, ([], 0))
        is_full = len(group) == most_files or filled + size > most_bytes > 0
        if not group or is_full or (consecutive and group is not groups[-1]):
            group, filled = [], 0
            groups.append(group)
        group.append(file.name)
        filling[element] = (group, filled + size)
    with_room = {
        group[0]
        for group, filled in filling.values()
        if len(group) != most_files and not filled >= most_bytes > 0
    }
    return [(group, group[0] not in with_room) for group in groups]


def _homes(files: Sequence[InputFile]) -> list[str]:
    """One element for each file, taking those that hold the most first, so that few are used."""
    unplaced = Counter(file.elements for file in files if file.elements)
    chosen: dict[frozenset[str], str] = {}
    while unplaced:
        holds: Counter[str] = Counter()
        for elements, count in unplaced.items():
            holds.update(dict.fromkeys(elements, count))
        best = max(sorted(holds), key=holds.__getitem__)
        for elements in [elements for elements in unplaced if best in elements]:
            chosen[elements] = best
            del unplaced[elements]
    home = next((chosen[file.elements] for file in files if file.elements), "")
    return [home := chosen.get(file.elements, home) for file in files]
