"""Chooses what to take from a staged archive."""

from __future__ import annotations

import os
import tarfile

from dirac_wms.pilot.workspace import Workspace
from dirac_wms.wire.errors import ArchiveError
from dirac_wms.wire.globs import depths_matched, is_glob


class Members:
    """Names and globs are read as in an OutputSandbox. With none, everything is taken as it is."""

    def __init__(self, patterns: list[str]) -> None:
        self.files: dict[str, str] = {}  # each file that was taken, and its name in the archive
        self._patterns = {pattern: _as_packed(pattern) for pattern in patterns}
        self._unmatched = dict.fromkeys(pattern for pattern in patterns if not is_glob(pattern))

    @property
    def missing(self) -> list[str]:
        """The names that nothing has matched. A glob needn't match."""
        return list(self._unmatched)

    def choose(self, name: str, header: tarfile.TarInfo) -> str | None:
        target = self._target(name.split("/")) if self._patterns else name
        if target and not header.isdir() and self.files.setdefault(target, name) != name:
            raise ArchiveError(f"both {self.files[target]} and {name} would be {target}")
        return target

    def _target(self, parts: list[str]) -> str | None:
        """A folder that matches brings its content with it."""
        depths: set[int] = set()
        for pattern, steps in self._patterns.items():
            if matched := {max(1, depth) for depth in depths_matched(steps, parts)}:
                self._unmatched.pop(pattern, None)
                depths |= matched
        return "/".join(parts[min(depths) - 1 :]) if depths else None


def _as_packed(pattern: str) -> list[str]:
    name = os.path.normpath(pattern)
    if not Workspace.holds(name):
        return [os.path.basename(name)]
    return [] if name == "." else name.split("/")
