"""Records an attempt's input files, so that they can be told from the files that it makes."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator

# How far a file's time can lag behind the clock, and how far on a file system that counts in seconds.
_TICK_NS, _COARSE_TICK_NS = 15 * 10**6, 2 * 10**9


class InputSnapshot:
    """Holds the names, in the attempt's folder, of inputs that the payload has left as they were."""

    def __init__(self, folder: str, began_ns: int) -> None:
        """`began_ns` is a time before the first input was fetched."""
        self._folder = folder
        self._began_ns = began_ns
        self._files: dict[str, tuple[int, int] | None] = {}
        self._folders: set[str] = set()
        self._trees: set[str] = set()

    def add(self, name: str) -> None:
        self._files[name] = None
        self._folders.update(folders_above(name))

    def add_tree(self, name: str) -> None:
        """A folder with whatever is in it, which spares a large merge a record of each file."""
        self._trees.add(name)
        self._folders.update(folders_above(name))

    def add_everything(self) -> None:
        for top, folders, files in os.walk(self._folder):
            prefix = f"{top}/"[len(self._folder) + 1 :]
            self._folders.update(prefix + name for name in folders)
            self._files.update((prefix + name, None) for name in files)

    def seal(self) -> None:
        """Call it last before the payload starts.

        Files that came without a time of their own all get one, so that no index is older than its data.
        It lies in the past, since a change within the same tick of the file system's clock would go unseen.
        """
        is_coarse = not os.stat(self._folder).st_mtime_ns % 10**9
        latest_ns = self._began_ns - (_COARSE_TICK_NS if is_coarse else _TICK_NS)
        for name in self._files:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                status = os.lstat(path := f"{self._folder}/{name}")
                if stat.S_ISREG(status.st_mode) and status.st_mtime_ns > latest_ns:
                    os.utime(path, ns=(latest_ns, latest_ns))
        self._files = {name: self._stamp(name) for name in self._files}

    def has_changed(self, name: str) -> bool:
        return name in self._files and name not in self

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        if name in self._trees or not self._trees.isdisjoint(folders_above(name)):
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


def folders_above(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name
