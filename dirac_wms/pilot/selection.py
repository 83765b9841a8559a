"""Finds the files that an attempt's names and globs stand for."""

from __future__ import annotations

import glob
import os
from collections.abc import Container
from pathlib import Path

from dirac_wms.pilot.workspace import Workspace

Entry = tuple[Path, str]


class LeaveOut:
    """The names in any of `groups`, except those in `named`."""

    def __init__(self, *groups: Container[str]) -> None:
        self.groups = list(groups)
        self.named: set[str] = set()

    def __contains__(self, name: object) -> bool:
        return name not in self.named and any(name in group for group in self.groups)


def select(patterns: list[str], workspace: Workspace, leave_out: LeaveOut) -> tuple[list[Entry], list[str]]:
    """What is there, and the names that aren't. What is named outright is no longer left out."""
    folder = workspace.folder
    entries: list[Entry] = []
    missing = []
    for pattern in patterns:
        paths = [workspace.path(pattern)]
        if os.path.exists(paths[0]):
            leave_out.named.add(os.path.relpath(paths[0], folder))
        else:
            if glob.escape(pattern) == pattern:
                missing.append(pattern)
            matches = glob.glob(os.path.join(glob.escape(folder), pattern), recursive=True)
            paths = [path for path in sorted(matches) if os.path.isfile(path) or os.path.isdir(path)]
        for path in paths:
            name = os.path.relpath(path, folder)
            if name not in leave_out:
                # A file from elsewhere comes back under its base name.
                outside = not workspace.holds(name)
                entries.append((Path(path), os.path.basename(os.path.normpath(path)) if outside else name))
    return entries, missing
