"""Reads the node's folders for a survey: within budgets, and always saying which path it waits for."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from dirac_wms.pilot.isolation.rules import folders_above, is_within

# What a folder is to the account: part of a tree of its own, else one that it can write to, or neither.
OWN, WRITABLE, OTHER, OTHERS_SOFTWARE = range(4)
# Of a folder that is beyond those budgets, the subfolders are looked at, and the names that are likely.
SUBFOLDERS, GUESSES = 4, 5
# For what must be searched to its end, and lies on a network file system.
_TO_THE_END = 6
_BUDGETS = {
    OWN: 30_000,
    WRITABLE: 30_000,
    OTHER: 8_000,
    OTHERS_SOFTWARE: 5_000,
    SUBFOLDERS: 30_000,
    GUESSES: 15_000,
    _TO_THE_END: 150_000,
}
_NETWORK_ENTRY_COST = 5
_LONGEST_SECONDS = 10.0
_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay", "squashfs", "rootfs")
_MOST_LINKS = 40


class FolderReader:
    """`mounts` gives each mount point's type. It keeps away from those that are `stalled`."""

    def __init__(self, mounts: Mapping[str, str], stalled: Sequence[str], has_budgets: bool) -> None:
        self.at = "/"  # what it waits for
        self.mounts = mounts
        self.stalled = list(stalled)
        self._left = {budget: entries * has_budgets for budget, entries in _BUDGETS.items()}
        self._deadline = time.monotonic() + _LONGEST_SECONDS

    @cached_property
    def _last_deadline(self) -> float:
        """What is searched to its end comes last, and must not be hidden because the rest was slow."""
        return time.monotonic() + _LONGEST_SECONDS

    def mount_of(self, path: str) -> str:
        return next((each for each in (path, *folders_above(path)) if each in self.mounts), "/")

    def is_local(self, path: str) -> bool:
        return self.mounts.get(self.mount_of(path), "rootfs") in _LOCAL

    def has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def room(self, budget: int, folder: str) -> int:
        """In entries of that folder."""
        return max(self._left[budget], 0) // self.cost(folder) if self.has_time() else 0

    def cost(self, folder: str) -> int:
        return 1 if self.is_local(folder) else _NETWORK_ENTRY_COST

    def spend(self, budget: int, cost: int) -> None:
        self._left[budget] -= cost

    def resolve(self, path: str, noted: dict[str, str]) -> str:
        """Empty if it isn't there, or doesn't answer. Otherwise the links on the way are put in `noted`."""
        real, steps, links = "/", path.split("/"), {}
        for _ in range(_MOST_LINKS):
            for index, step in enumerate(steps):
                self.at = onward = os.path.normpath(os.path.join(real, step))
                if any(is_within(onward, point) for point in self.stalled):
                    return ""
                try:
                    target = os.readlink(onward) if stat.S_ISLNK(os.lstat(onward).st_mode) else ""
                except OSError:
                    return ""
                if target:
                    links[onward] = target
                    real, steps = "/" if target[0] == "/" else real, [*target.split("/"), *steps[index + 1 :]]
                    break
                real = onward
            else:
                noted.update(links)
                return real
        return ""

    def scan(self, folder: str, most: int) -> list[os.DirEntry[str]] | None:
        self.at, entries = folder, []
        try:
            with os.scandir(folder) as listing:
                for entry in itertools.islice(listing, most):
                    self.at = entry.path
                    entries.append(entry)
        except OSError:
            return None
        return entries

    def look_at(self, paths: Iterable[str]) -> dict[str, os.stat_result]:
        entries = {}
        for path in paths:
            self.at = path
            with contextlib.suppress(OSError):
                entries[path] = os.lstat(path)
        return entries

    def every_entry(
        self, folder: str, skipped: Mapping[str, str], has_limits: bool
    ) -> Iterator[tuple[str, os.stat_result]]:
        """Or else it raises an OSError. On a local disk the only limit is time."""
        self.at, is_local = folder, self.is_local(folder)
        most = (
            math.inf if is_local or not has_limits else max(self._left[_TO_THE_END], 0) // _NETWORK_ENTRY_COST
        )
        deadline, count = self._last_deadline if has_limits else math.inf, 0
        if not most or time.monotonic() > deadline:
            raise TimeoutError
        try:
            with os.scandir(folder) as listing:
                for count, entry in enumerate(listing, 1):
                    if count > most or time.monotonic() > deadline:
                        raise TimeoutError
                    self.at = path = entry.path
                    try:
                        if path not in skipped:
                            yield path, entry.stat(follow_symlinks=False)
                    except FileNotFoundError:
                        continue
        finally:
            self.spend(_TO_THE_END, 0 if is_local else (count + 1) * _NETWORK_ENTRY_COST)
