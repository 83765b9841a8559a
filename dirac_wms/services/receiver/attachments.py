"""Files that a browser has sent, and which of them each InputSandbox entry means.

A browser tells a file's name, or its path inside a chosen folder, but never where it lies.
"""

import posixpath
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from dirac_wms.core.errors import BadInput, TooLarge

MOST_FILES = 500
_MOST_PATTERNS = 200
_COMMAND_LINE = "submit it with the command line"

_Path = tuple[str, ...]


class Attachment(NamedTuple):
    """It is kept as an input archive of its owner's, which holds this one file under its last name."""

    path: str
    size: int
    sha256: str


class Placed(NamedTuple):
    name: str  # in the job's folder
    attachment: Attachment


class Attachments:
    """A path means itself, or the same inside a chosen folder, or else its end, such as a lone file."""

    def __init__(self, attachments: Iterable[Attachment]) -> None:
        # What is below each file and folder.
        self._nodes: dict[_Path, list[Attachment]] = {}
        for attachment in sorted(attachments):
            parts = tuple(attachment.path.split("/"))
            for depth in range(1, len(parts) + 1):
                self._nodes.setdefault(parts[:depth], []).append(attachment)
        self._inside: dict[_Path, list[_Path]] = {}
        for node in (node for node in self._nodes if node[1:]):
            self._inside.setdefault(node[1:], []).append(node)
        self._meant_by: dict[_Path, str] = {}
        self._patterns = 0

    def find(self, written: str, patterns: bool = True) -> list[Placed]:
        path = posixpath.normpath(written.removeprefix("file://"))
        parts = tuple(part for part in path.split("/") if part not in ("", "."))
        nodes = self._exact(parts, path)
        if not nodes and patterns and re.search(r"[*?[]", path):
            nodes = self._matching(parts, path)
        return [
            Placed(attachment.path.split("/", len(node) - 1)[-1], attachment)
            for node in nodes
            for attachment in self._nodes[node]
        ]

    def _exact(self, parts: _Path, path: str) -> list[_Path]:
        ends = [parts[start:] for start in range(len(parts)) if parts[start:] in self._nodes]
        nodes = [parts] if parts in self._nodes else self._inside.get(parts) or ends[:1]
        if nodes[1:]:
            raise BadInput(f"{path} could be {' or '.join('/'.join(node) for node in nodes[:2])}: remove one")
        for node in nodes:
            # Or `run1/in.dat` and `run2/in.dat` would silently be one file.
            if self._meant_by.setdefault(node, path) != path:
                raise BadInput(
                    f"{self._meant_by[node]} and {path} can't both be {'/'.join(node)}: "
                    "add the folders that hold them"
                )
        return nodes

    def _matching(self, pattern: _Path, path: str) -> list[_Path]:
        self._patterns += 1
        if self._patterns > _MOST_PATTERNS:
            raise TooLarge(f"InputSandbox has more than {_MOST_PATTERNS} patterns: {_COMMAND_LINE}")
        if "**" in pattern:
            raise BadInput(f"InputSandbox has `**` in {path[:300]}: name the folder, or {_COMMAND_LINE}")
        # Not by its end alone, as `data/*` would then mean every lone file.
        for skipped, wanted in ((0, pattern), (1, pattern), *[(0, pattern[-1:])] * (pattern[-1] != "*")):
            if nodes := [node for node in self._nodes if _fits(node[skipped:], wanted)]:
                return nodes
        return []


def _fits(parts: _Path, pattern: _Path) -> bool:
    """As in a shell, a wildcard passes over hidden files."""
    return len(parts) == len(pattern) and all(
        fnmatchcase(part, wanted) and (wanted.startswith(".") or not part.startswith("."))
        for part, wanted in zip(parts, pattern, strict=True)
    )
