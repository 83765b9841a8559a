"""Finds the files that an attempt's names and globs stand for."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path

from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.wire.errors import ArchiveTooLarge
from dirac_wms.wire.globs import depths_matched, find, is_glob, leads_back

Entry = tuple[Path, str]


class LeaveOut:
    """The names in any of `groups` or in `inputs`, except those in `named`."""

    def __init__(self, *groups: Container[str]) -> None:
        self.groups = list(groups)
        self.inputs: Container[str] = ()
        self.named: set[str] = set()

    def __contains__(self, name: object) -> bool:
        if name in self.named or not isinstance(name, str):
            return False
        return name in self.inputs or any(name in group for group in self.groups)


def select(
    patterns: list[str], workspace: Workspace, leave_out: LeaveOut, check: Callable[[], object]
) -> tuple[list[Entry], list[str]]:
    """What is there, and the names that aren't. What is named outright is no longer left out."""
    named = {pattern: path for pattern in patterns if os.path.exists(path := workspace.final_path(pattern))}
    leave_out.inputs = workspace.not_for_globs
    leave_out.named.update(os.path.relpath(workspace.path(name), workspace.folder) for name in named)
    entries: list[Entry] = []
    missing = []
    for pattern in patterns:
        check()
        if pattern in named:
            entries.append((Path(named[pattern]), _name(workspace.path(pattern), workspace)))
        elif not is_glob(pattern):
            missing.append(pattern)
        else:
            try:
                paths = find(pattern, workspace.folder, check)
            except ArchiveTooLarge as error:
                missing.append(f"{pattern} ({error})")
                continue
            for path in paths:
                check()
                if _has_content(path) and os.path.relpath(path, workspace.folder) not in leave_out:
                    entries.append((Path(path), _name(path, workspace)))
    return entries, missing


def among_outputs(listing: str, folder: str, outputs: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each program of a `cut_short` list, with a file that one of these names or globs would take."""
    lines, folder = listing.split("\n"), os.path.realpath(folder)
    patterns = [os.path.relpath(os.path.realpath(os.path.join(folder, each)), folder) for each in outputs]
    for program, path in zip(lines[::2], lines[1::2]):
        if path.startswith("/") and not path.endswith(" (deleted)"):
            name = os.path.relpath(path, folder)
            is_all_wanted = "." in patterns and not name.startswith("../")
            if is_all_wanted or any(_covers(each, name) for each in patterns):
                yield program, name


def _covers(pattern: str, name: str) -> bool:
    is_as_far_out = pattern.count("../") == name.count("../")
    return is_as_far_out and bool(depths_matched(pattern.split("/"), name.split("/")))


def _has_content(path: str) -> bool:
    return os.path.isfile(path) or (os.path.isdir(path) and not (os.path.islink(path) and leads_back(path)))


def _name(path: str, workspace: Workspace) -> str:
    """A file from elsewhere goes by its base name, and if that is a log's, by its folder's name too."""
    name = os.path.relpath(path, workspace.folder)
    if workspace.holds(name):
        return name
    folder, name = os.path.split(os.path.normpath(path))
    return f"{os.path.basename(folder) or 'root'}/{name}" if name in workspace.log_names.values() else name
