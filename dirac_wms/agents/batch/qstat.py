"""Reads the output of `qstat` and `pbsnodes`, from PBS Pro, Torque or Slurm's imitation of them."""

import re
from collections.abc import Iterator

_RECORD = re.compile(r"^Job Id:[ \t]*(\S+)", re.MULTILINE)
# Slurm's qstat indents with the tab that the others keep for folded lines.
_ATTRIBUTE = re.compile(r"^(?:    |\t)([\w.]+) = (.*(?:\n\t(?![\w.]+ = ).*)*)", re.MULTILINE)
_QUEUE = re.compile(r"^(\S+) .* \d+ +(\d+) +(?:--|\d+) +[ED] [RS] *$", re.MULTILINE)
_CPUS = re.compile(r"^\s+(?:np|resources_available\.ncpus) = (\d+)", re.MULTILINE)
_UNUSABLE = re.compile(r"^\s+state = .*(down|offline|unknown)", re.MULTILINE | re.IGNORECASE)
_QUEUE_COLUMN = 15


def jobs(listing: str) -> Iterator[tuple[str, dict[str, str]]]:
    """The id and attributes of each job in `qstat -f`.

    Torque prints a value's line breaks as they are, so only a new id ends a record, and the first value
    of an attribute counts.
    """
    heads = list(_RECORD.finditer(listing))
    ends = [*(head.start() for head in heads[1:]), len(listing)]
    for head, end in zip(heads, ends, strict=False):
        pairs = reversed(_ATTRIBUTE.findall(listing, head.end(), end))
        yield head[1], {name: value.replace("\n\t", "").strip() for name, value in pairs}


def waiting(table: str, queue: str) -> int | None:
    """From `qstat -q`, in `queue` or else in all. None if there is no such row."""
    counts = [int(count) for name, count in _QUEUE.findall(table) if not queue or _is_named(name, queue)]
    return sum(counts) if counts else None


def cpus(listing: str) -> int:
    """From `pbsnodes -a`, of the nodes that are in service."""
    nodes = (node for node in re.split(r"\n(?=\S)", listing) if not _UNUSABLE.search(node))
    return sum(int(found[1]) for node in nodes if (found := _CPUS.search(node)))


def _is_named(cell: str, queue: str) -> bool:
    return cell == queue or (len(cell) >= _QUEUE_COLUMN and queue.startswith(cell.rstrip("*")))
