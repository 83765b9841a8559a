"""Chooses what to take from a staged archive."""

from __future__ import annotations

import glob
import os
import tarfile
from fnmatch import fnmatchcase

from dirac_wms.pilot.workspace import Workspace
from dirac_wms.wire.errors import ArchiveError


class Members:
    """Names and globs are read as in an OutputSandbox. With none, everything is taken as it is."""

    def __init__(self, patterns: list[str]) -> None:
        self.files: dict[str, str] = {}  # each file that was taken, and its name in the archive
        self.comments: dict[str, str] = {}
        self._patterns = {pattern: _as_packed(pattern) for pattern in patterns}
        self._unmatched = dict.fromkeys(pattern for pattern in patterns if glob.escape(pattern) == pattern)

    @property
    def missing(self) -> list[str]:
        """The names that nothing has matched. A glob needn't match."""
        return list(self._unmatched)

    def choose(self, name: str, header: tarfile.TarInfo) -> str | None:
        target = self._target(name.split("/")) if self._patterns else name
        if target and not header.isdir() and self.files.setdefault(target, name) != name:
            raise ArchiveError(f"both {self.files[target]} and {name} would be {target}")
        if target and "comment" in header.pax_headers:
            self.comments[target] = header.pax_headers["comment"]
        return target

    def _target(self, parts: list[str]) -> str | None:
        """A folder that matches brings its content with it."""
        target = None
        for depth in range(1, len(parts) + 1):
            for pattern, wanted in self._patterns.items():
                if _matches(parts[:depth], wanted) or not wanted:
                    self._unmatched.pop(pattern, None)
                    target = target or "/".join(parts[depth - 1 :])
        return target


def _as_packed(pattern: str) -> list[str]:
    name = os.path.normpath(pattern)
    if not Workspace.holds(name):
        return [os.path.basename(name)]
    return [] if name == "." else name.split("/")


def _matches(parts: list[str], wanted: list[str]) -> bool:
    if not wanted:
        return not parts
    if wanted[0] == "**":
        return any(_matches(parts[skipped:], wanted[1:]) for skipped in range(len(parts) + 1))
    if not parts or not (parts[0] == wanted[0] or fnmatchcase(parts[0], wanted[0])):
        return False
    return _matches(parts[1:], wanted[1:])
