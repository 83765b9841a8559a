"""Reads the output of `qstat` and `pbsnodes`, from PBS Pro, Torque or Slurm's imitation of them."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

UNKNOWN_JOB_CODE = 153

# Slurm's qstat indents with the tab that the others keep for folded lines.
_ATTRIBUTE = re.compile(r"^(?:    |\t)([\w.]+) = (.*(?:\n\t(?![\w.]+ = ).*)*)", re.MULTILINE)
_NODE_ATTRIBUTE = re.compile(r"^[ \t]+([\w.]+) = (.*)", re.MULTILINE)
_QUEUE = re.compile(r"^(\S+) .* \d+ +(\d+) +(?:--|\d+) +[ED] [RS] *$", re.MULTILINE)
_UNUSABLE = re.compile(r"down|offline|unknown", re.IGNORECASE)
# In Torque's list of a node's jobs, the CPUs that each has: `0-3,6/17.head,4/18.head`.
_TAKEN = re.compile(r"(?:^|,) *(\d+)(?:-(\d+))?(?=[,/])")
_QUEUE_COLUMN = 15
_WORD_BYTES = 8


class Node(NamedTuple):
    attributes: Mapping[str, str]
    in_service: bool
    cpus: int
    idle_cpus: int
    memory_mb: int
    gpus: int


def records(kind: str, listing: str) -> Iterator[tuple[str, dict[str, str]]]:
    """The name and attributes of each `Job Id`, `Queue` or `Server` in `qstat -f`.

    Torque prints a value's line breaks as they are, so only a new name ends a record, and the first value
    of an attribute counts.
    """
    heads = list(re.finditer(rf"^{kind}:[ \t]*(\S+)", listing, re.MULTILINE))
    ends = [*(head.start() for head in heads[1:]), len(listing)]
    for head, end in zip(heads, ends, strict=False):
        pairs = reversed(_ATTRIBUTE.findall(listing, head.end(), end))
        yield head[1], {name: value.replace("\n\t", "").strip() for name, value in pairs}


def waiting(table: str, queue: str) -> int | None:
    """From `qstat -q`, in `queue` or else in all. None if there is no such row."""
    counts = [int(count) for name, count in _QUEUE.findall(table) if not queue or _is_named(name, queue)]
    return sum(counts) if counts else None


def nodes(listing: str) -> list[Node]:
    """From `pbsnodes -a`."""
    return [_node(dict(_NODE_ATTRIBUTE.findall(text))) for text in re.split(r"\n(?=\S)", listing)]


def number(text: str) -> int:
    return int(text) if text.isdecimal() else 0


def megabytes(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+)([kmgtp]?)([bw]?)", text.lower())):
        return 0
    unit = _WORD_BYTES if found[3] == "w" else 1
    return (int(found[1]) * unit << 10 * " kmgtp".index(found[2] or " ")) >> 20


def _node(values: Mapping[str, str]) -> Node:
    """Each figure under PBS Pro's name, or else under Torque's."""
    state = values.get("state", "")
    cpus = number(values.get("resources_available.ncpus") or values.get("np", ""))
    ranges = _TAKEN.findall(values.get("jobs", ""))
    taken = number(values.get("resources_assigned.ncpus", "")) or sum(
        int(last or first) - int(first) + 1 for first, last in ranges
    )
    reported = re.search(r"\bphysmem=(\w+)", values.get("status", ""))
    memory_mb = megabytes(values.get("resources_available.mem") or (reported[1] if reported else ""))
    gpus = number(values.get("resources_available.ngpus") or values.get("gpus", ""))
    idle = max(0, cpus - taken) if state == "free" else 0
    return Node(values, not _UNUSABLE.search(state), cpus, idle, memory_mb, gpus)


def _is_named(cell: str, queue: str) -> bool:
    return cell == queue or (len(cell) >= _QUEUE_COLUMN and queue.startswith(cell.rstrip("*")))
