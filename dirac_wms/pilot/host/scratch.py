"""The pilot's scratch folder, in which attempts get theirs."""

from __future__ import annotations

import os
import stat

from dirac_wms.pilot.host import short_path
from dirac_wms.pilot.host.guardian import remove_tree

_PRIVATE = 0o700


class Scratch:
    """Renames an empty folder for the next attempt: removing one can cost as much as starting a payload."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._short_path = short_path.of(path) or path
        self._spares: list[str] = []

    def shorten(self, folder: str) -> str:
        """The shortest name of a folder in it."""
        return self._short_path + folder.removeprefix(self.path)

    def make(self, folder: str) -> None:
        if self._spares:
            os.rename(self._spares.pop(), folder)
        else:
            os.mkdir(folder, _PRIVATE)

    def take_back(self, folder: str) -> bool:
        """False, leaving it to the caller, unless it is as good as new."""
        try:
            if os.lstat(folder).st_mode != stat.S_IFDIR | _PRIVATE or os.listdir(folder):
                return False
        except OSError:
            return False
        self._spares.append(folder)
        return True

    def drop_spares(self) -> None:
        while self._spares:
            remove_tree(self._spares.pop())
