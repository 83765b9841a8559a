"""Tells what an attempt was given from what it made."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

_BACKDATE_NS = 2 * 10**9


class Given:
    """Holds the names, in the attempt's folder, of inputs that the payload has left as they were."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._files: dict[str, tuple[int, int] | None] = {}
        self._folders: set[str] = set()
        self._trees: set[str] = set()

    def add(self, name: str) -> None:
        self._files[name] = None
        self._folders.update(_folders_above(name))

    def add_tree(self, name: str) -> None:
        """A folder with whatever is in it, which spares a large merge a record of each file."""
        self._trees.add(name)
        self._folders.update(_folders_above(name))

    def add_everything(self) -> None:
        for top, folders, files in os.walk(self._folder):
            prefix = f"{top}/"[len(self._folder) + 1 :]
            self._folders.update(prefix + name for name in folders)
            self._files.update((prefix + name, None) for name in files)

    def seal(self) -> None:
        """Call it last before the payload starts."""
        for name in self._files:
            path = f"{self._folder}/{name}"
            if os.path.isfile(path):
                # A change within the same tick of the file system's clock would go unseen.
                earlier = os.stat(path).st_mtime_ns - _BACKDATE_NS
                os.utime(path, ns=(earlier, earlier))
        self._files = {name: self._stamp(name) for name in self._files}

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        if name in self._trees or not self._trees.isdisjoint(_folders_above(name)):
            return True
        if name in self._files:
            return self._files[name] == self._stamp(name)
        if name in self._folders:
            with contextlib.suppress(OSError), os.scandir(f"{self._folder}/{name}") as entries:
                return all(f"{name}/{entry.name}" in self for entry in entries)
        return False

    def _stamp(self, name: str) -> tuple[int, int] | None:
        try:
            status = os.stat(f"{self._folder}/{name}")
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns


def _folders_above(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name
