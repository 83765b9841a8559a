"""Globs as a shell reads them, in a time that no link and no pattern can make endless.

A wildcard passes over hidden names. `**` stands for any number of folders, and enters each only once.
"""

from __future__ import annotations

import errno
import fnmatch
import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from dirac_wms.wire.errors import ArchiveTooLarge

MAX_NAMES = 5_000_000

# Opening a folder costs about as much as reading this many names in it.
_FOLDER_COST = 20
_NAMES_BETWEEN_CHECKS = 1000
_NO_FOLDER = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.ENAMETOOLONG)


class Walk:
    """Reads folders until it has seen too much. `check` is called often, and may raise to end the work."""

    def __init__(self, check: Callable[[], object]) -> None:
        self._check = check
        self._left = MAX_NAMES

    def entries(self, folder: str) -> Iterator[os.DirEntry[str]]:
        self.spend(_FOLDER_COST)
        with os.scandir(folder) as listing:
            for entry in listing:
                self.spend(1)
                yield entry

    def spend(self, names: int) -> None:
        self._left -= names
        if self._left < 0:
            raise ArchiveTooLarge("it leads to too many files and folders to search")
        if self._left % _NAMES_BETWEEN_CHECKS < names:
            self._check()


def is_glob(text: str) -> bool:
    return bool(re.search(r"[*?[]", text))


def leads_back(link: str) -> bool:
    """Whether a link points to a folder that it is itself in."""
    target = os.path.realpath(link).rstrip("/")
    return f"{os.path.realpath(os.path.dirname(link))}/".startswith(f"{target}/")


def find(pattern: str, folder: str, check: Callable[[], object] = lambda: None) -> list[str]:
    """The paths that exist, sorted. Too long a search is an ArchiveTooLarge, a disk's fault an OSError."""
    walk, steps = Walk(check), pattern.split("/")
    paths = ["/" if pattern.startswith("/") else folder]
    for number, step in enumerate(steps, 1):
        is_last = number == len(steps)
        if step == "**":
            paths = _below(paths, walk, with_files=is_last)
        elif is_glob(step):
            paths = [
                entry.path
                for path in paths
                for entry in _readable(path, walk)
                if _fits(entry.name, step) and (is_last or os.path.isdir(entry))
            ]
        else:
            walk.spend(len(paths))
            paths = [os.path.join(path, step) for path in paths]
    return sorted(filter(os.path.exists, set(paths)))


def depths_matched(steps: Sequence[str], parts: Sequence[str]) -> set[int]:
    """Each n for which a pattern, split at its slashes, matches the first n parts of a name."""
    reached = {0}
    for step in steps:
        if step == "**":
            for depth, part in enumerate(parts):
                if depth in reached and not part.startswith("."):
                    reached.add(depth + 1)
        else:
            ahead = (depth for depth in reached if depth < len(parts))
            reached = {depth + 1 for depth in ahead if parts[depth] == step or _fits(parts[depth], step)}
        if not reached:
            break
    return reached


def _fits(name: str, step: str) -> bool:
    return (step.startswith(".") or not name.startswith(".")) and fnmatch.fnmatchcase(name, step)


def _readable(folder: str, walk: Walk) -> Iterator[os.DirEntry[str]]:
    try:
        yield from walk.entries(folder)
    except OSError as error:
        if error.errno not in _NO_FOLDER:
            raise


def _below(tops: list[str], walk: Walk, with_files: bool) -> list[str]:
    """Links are followed last, so that a folder which has a name of its own here goes by that."""
    found = []
    entered: set[tuple[int, int]] = set()
    waiting = deque(sorted(filter(os.path.isdir, tops), key=lambda top: (os.path.islink(top), top)))
    while waiting:
        try:
            status = os.stat(folder := waiting.popleft())
        except (FileNotFoundError, PermissionError):
            continue
        if (status.st_dev, status.st_ino) in entered:
            continue
        entered.add((status.st_dev, status.st_ino))
        found.append(folder)
        for entry in sorted(_readable(folder, walk), key=lambda entry: entry.name):
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                waiting.appendleft(entry.path)
            elif entry.is_symlink() and os.path.isdir(entry):
                walk.spend(_FOLDER_COST)
                if not leads_back(entry.path):
                    waiting.append(entry.path)
            elif with_files:
                found.append(entry.path)
    return found
