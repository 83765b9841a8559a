"""Searches the node's folders for what is private to the pilot's account.

Software, and what the site names, is searched to its end wherever the account can write. Other folders are
searched as far as a budget goes. Root needs no search where its mounts can be id-mapped.
"""

from __future__ import annotations

import contextlib
import heapq
import os
import stat
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dirac_wms.pilot.isolation import id_mapping
from dirac_wms.pilot.isolation.folder_reader import (
    GUESSES,
    OTHER,
    OTHERS_SOFTWARE,
    OWN,
    SUBFOLDERS,
    WRITABLE,
    FolderReader,
)
from dirac_wms.pilot.isolation.rules import (
    COVER,
    IF_PUBLIC,
    READ,
    SOFTWARE,
    UNSEARCHED,
    folders_above,
    is_within,
    kind_at,
)

_FOLDER_ENTRIES = 5_000
# Each of these costs a mount.
OWN_TREES_ENTRIES, COVERS_IN_A_FOLDER, LISTED_ENTRIES = 500, 200, 64
_SCATTERED_COVERS, _NEIGHBOURS = 1_000, 256


class Start(NamedTuple):
    """What a survey starts from."""

    given: Sequence[tuple[str, str]]  # paths with their kinds, of which later ones overrule
    shared: Sequence[str]  # payloads may write in these
    neighbourhood: str  # other pilots' folders may appear there
    homes: Sequence[str]
    leads: Sequence[str]  # paths that the account is known to use
    names: Sequence[str]  # that its folders, or those above them, are likely to have
    personal_group: int  # what only that group can read is private too
    is_thorough: bool
    grants_entries: bool  # as under Landlock, every folder above a cover is shown entry by entry


class Walk:
    """It goes breadth first, and each folder's siblings get equal shares of the effort."""

    def __init__(self, start: Start, reader: FolderReader, mapping: int | None) -> None:
        self.start = start
        self.reader = reader
        self._mapping = mapping
        self._can_map: dict[str, bool] = {}  # by mount point
        self._as_they_are: set[str] = set()  # named, and shown with the account's own rights
        self.uid, self._groups = os.geteuid(), {os.getegid(), *os.getgroups()}
        self.rules = dict.fromkeys(reader.stalled, COVER)
        self.named: set[str] = set()  # the rules that were given
        self.needed: list[str] = []  # the folders that have to be shown entry by entry
        self.links: dict[str, str] = {}
        self.files: set[str] = set()  # the covers that aren't folders
        self._shared: list[str] = []
        self._first: set[str] = set()  # the folders that are read whatever the budget
        self._leads: dict[str, set[str]] = {}  # by folder, the entries that are looked at in any case
        self.statuses: dict[str, os.stat_result] = {}  # of the folders that were visited
        self.contents: dict[str, dict[str, os.stat_result]] = {}  # what is public, of those read to the end
        self.unlistable: dict[str, dict[str, os.stat_result]] = {}  # what is known to be public in each
        self.trees: dict[str, list[str]] = {}  # the account's own folders, by the topmost
        self.sizes: dict[str, int] = {}  # of those trees, in entries to show
        self.unfinished: set[str] = set()
        self.all_private: list[str] = []  # named folders in which nothing is left to show
        self.searched: dict[str, os.stat_result] = {}  # the folders that were searched with no budget
        self._to_search: list[tuple[str, str]] = []  # the tops of those, with the kinds that named them
        self.bound: dict[str, list[str]] = {}  # the account's own folders, by the named one that they are in
        # The inverse of its share, the path, the tree that its parent is in, and the kind that named it.
        self._queue: list[tuple[int, str, str, str]] = []

    def run(self) -> None:
        start = self.start
        for path, kind in start.given:
            self._take(path, kind)
        named = self.named = set(self.rules)
        for path in sorted(named):
            kind = self.rules[path]
            if kind in (READ, SOFTWARE) and kind_at(os.path.dirname(path), self.rules) == UNSEARCHED:
                self.rules[path] = UNSEARCHED
            elif kind in (READ, SOFTWARE):
                heapq.heappush(self._queue, (0 if path == "/etc" else 1, path, "", kind))
        self.rules["/"] = READ
        self._try_mounts()
        # What an automounter adds later would be writable, and even to cover a dead mount may hang.
        automounts = [point for point, kind in self.reader.mounts.items() if kind == "autofs"]
        needed = self.needed = ["/", *automounts, *map(os.path.dirname, self.reader.stalled)]
        # Root makes new secrets there.
        needed += ["/etc"] * (self.uid == 0 and not self.is_mapped("/etc"))
        self._shared = [self.reader.resolve(path, self.links) or path for path in start.shared]
        neighbourhood = self.reader.resolve(start.neighbourhood, self.links) or "/"
        self._first = {*needed, neighbourhood}
        # What is private is often beside the installation or the agent's files.
        self._follow([*self._first, *named, *self._shared, *self._used_paths()])
        if self._mapping is not None:
            self._follow(filter(self.is_surveyed, self.reader.mounts))
        self._visit(1, "/", "", "")
        while self._queue or self._to_search:
            if self._queue:
                self._visit(*heapq.heappop(self._queue))
            else:
                # Software comes last, since what is left of it can't be hidden.
                self._to_search.sort(key=lambda each: each[1] != SOFTWARE)
                while self._to_search:
                    self._search(*self._to_search.pop())
        if len(self.contents.get(neighbourhood, ())) <= _NEIGHBOURS:
            needed.append(neighbourhood)

    def is_surveyed(self, path: str) -> bool:
        return kind_at(path, self.rules) in (READ, SOFTWARE)

    def is_mapped(self, path: str) -> bool:
        """Whether a sandbox can show it on an id-mapped mount, where the kernel closes what is private."""
        if self._mapping is None or not self._as_they_are.isdisjoint((path, *folders_above(path))):
            return False
        if (point := self.reader.mount_of(path)) not in self._can_map:
            self._can_map[point] = self.reader.is_local(point) and id_mapping.can_map(point, self._mapping)
        return self._can_map[point]

    def is_shared(self, folder: str) -> bool:
        return any(is_within(folder, each) for each in self._shared)

    def can_write(self, folder: str, status: os.stat_result) -> bool:
        """In a way that matters to a sandbox."""
        writers = stat.S_IWOTH | (stat.S_IWGRP if status.st_gid in self._groups else 0)
        can_write = self.uid in (0, status.st_uid) or bool(status.st_mode & writers)
        return can_write and not self.is_mapped(folder)

    def _is_private(self, status: os.stat_result) -> bool:
        """A read-only mount doesn't keep a payload from a socket or a FIFO."""
        if stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode):
            return True
        public = stat.S_IROTH | (stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else 0)
        is_the_accounts = status.st_uid == self.uid or status.st_gid == self.start.personal_group
        return is_the_accounts and status.st_mode & public != public

    def _take(self, path: str, kind: str) -> None:
        real = self.reader.resolve(path, self.links)
        if real == "/" or not real:
            return
        status = os.lstat(real)
        if kind == IF_PUBLIC:
            if not self._is_private(status):
                self.rules.setdefault(real, READ)
            return
        if kind == UNSEARCHED or (kind in (READ, SOFTWARE) and self._is_private(status)):
            self._as_they_are.add(real)
            # All of a private installation is as private, and jobs need it.
            kind = READ if kind == READ else UNSEARCHED
        self.rules[real] = kind
        if not stat.S_ISDIR(status.st_mode):
            self.files.add(real)

    def _used_paths(self) -> Iterator[str]:
        """Where the leads end, and the links at the top of the home."""
        paths, reader = list(self.start.leads), self.reader
        for home in filter(None, (reader.resolve(home, {}) for home in self.start.homes)):
            paths += [entry.path for entry in reader.scan(home, _FOLDER_ENTRIES) or () if entry.is_symlink()]
        for path in paths if self.start.is_thorough else ():
            if kind_at(path, self.rules) != UNSEARCHED and reader.has_time():
                yield reader.resolve(path, {}) or "/"

    def _follow(self, paths: Iterable[str]) -> None:
        for path in paths:
            for folder in folders_above(path):
                self._leads.setdefault(folder, set()).add(path)
                path = folder

    def _try_mounts(self) -> None:
        """Every one that is shown, however deep it lies, since a sandbox must make each read-only."""
        for point in self.reader.mounts:
            if not self.reader.is_local(point) and self.is_surveyed(point):
                self.reader.at = point
                try:
                    os.lstat(point)
                except (PermissionError, FileNotFoundError):
                    pass
                except OSError:
                    self.reader.stalled.append(point)
                    self.rules[point] = COVER

    def _visit(self, dilution: int, folder: str, tree: str, named_as: str) -> None:
        status = self.reader.look_at([folder]).get(folder)
        if not status or not stat.S_ISDIR(status.st_mode) or self.sizes.get(tree, 0) > OWN_TREES_ENTRIES:
            return
        self.statuses[folder] = status
        can_write = self.can_write(folder, status)
        is_owned = can_write and self.uid in (0, status.st_uid)
        is_exempt = folder == "/" or self.reader.mounts.get(folder) == "autofs"
        # A sticky folder, such as /scratch, is for everybody's own files.
        is_own = is_owned or (can_write and bool(status.st_mode & stat.S_ISVTX))
        is_own = is_own and not (named_as or is_exempt or self.is_shared(folder))
        tree = (tree if tree and is_owned else folder) if is_own else ""
        is_software, is_mapped = named_as == SOFTWARE, self.is_mapped(folder)
        paths: list[str] = []
        is_whole = False
        if folder in self._first or not (is_mapped or (is_software and can_write)):
            budget = OWN if is_own else WRITABLE if can_write else OTHERS_SOFTWARE if is_software else OTHER
            paths, is_whole = self._read(folder, budget)
        if not is_whole and can_write and not is_exempt:
            if not named_as:
                self.unfinished.add(tree or folder)
                self.sizes.update({tree: OWN_TREES_ENTRIES + 1} if tree else {})
            elif self.start.is_thorough:
                self._to_search.append((folder, named_as))
            return
        if not is_whole:
            if not os.access(folder, os.X_OK):
                return
            is_unlikely = is_mapped or is_software
            paths = [*(self._leads.get(folder, ()) if is_unlikely else self._sample(folder, bool(paths)))]
        entries = self.reader.look_at(path for path in paths if self.rules.get(path) != COVER)
        private = {
            path for path, each in entries.items() if path not in self.rules and self._is_private(each)
        }
        public = {path: each for path, each in entries.items() if path not in private}
        self._cover({path: entries[path] for path in private}, is_software)
        if is_whole and private and not public and self.rules.get(folder) == READ:
            self.all_private.append(folder)
        if is_whole:
            self.contents[folder] = public
        elif not os.access(folder, os.R_OK):
            self.unlistable[folder] = public
        is_crowded = len(private) > COVERS_IN_A_FOLDER and folder != "/" and not is_software
        if top := tree or (folder if is_crowded else ""):
            self.trees.setdefault(top, []).append(folder)
            self.sizes[top] = self.sizes.get(top, 1) + (len(public) if is_whole else OWN_TREES_ENTRIES)
        elif named_as == READ and is_owned and is_whole:
            top = next(each for each in (folder, *folders_above(folder)) if each in self.rules)
            self.bound.setdefault(top, []).append(folder)
        inner = [
            path for path, each in public.items() if stat.S_ISDIR(each.st_mode) and path not in self.rules
        ]
        for path in inner:
            share = dilution * (1 if os.path.basename(path) in self.start.names else len(inner) + 1)
            share = min(share, 1) if path in self._leads.get(folder, ()) else share
            heapq.heappush(self._queue, (share, path, tree if is_owned else "", named_as))

    def _search(self, top: str, named_as: str) -> None:
        """All that the account can write to in a tree, at less cost for each entry than a visit has."""
        is_software, folders, covers = named_as == SOFTWARE, deque([(top, self.statuses[top])]), 0
        while folders:
            folder, status = folders.popleft()
            private, inner = {}, []
            has_limits = not is_software or not (self.uid == 0 or self.reader.is_local(folder))
            try:
                for path, each in self.reader.every_entry(folder, self.rules, has_limits):
                    if self._is_private(each):
                        private[path] = each
                    elif stat.S_ISDIR(each.st_mode):
                        inner.append((path, each))
                is_finished = len(private) <= min(COVERS_IN_A_FOLDER, _SCATTERED_COVERS - covers)
            except OSError:
                is_finished = False
            if not (is_finished or is_software):
                self.unfinished.add(folder)
                continue
            covers += len(private)
            self._cover(private, is_software)
            self.searched[folder] = status
            for path, each in inner:
                if self.can_write(path, each) and self.reader.mounts.get(path) != "autofs":
                    folders.append((path, each))
                else:
                    heapq.heappush(self._queue, (len(inner), path, "", named_as))

    def _cover(self, private: dict[str, os.stat_result], is_software: bool) -> None:
        self.rules.update(dict.fromkeys(private, COVER))
        # Landlock lets no folder above a closed one be listed, and Python must list its own.
        as_files = is_software and self.start.grants_entries
        self.files.update(path for path in private if as_files or not stat.S_ISDIR(private[path].st_mode))

    def _read(self, folder: str, budget: int) -> tuple[list[str], bool]:
        """Its entries, and whether those are all."""
        reader = self.reader
        most = _FOLDER_ENTRIES if folder in self._first else min(_FOLDER_ENTRIES, reader.room(budget, folder))
        if most <= 0 or (listing := reader.scan(folder, most + 1)) is None:
            return [], False
        paths, is_whole = [entry.path for entry in listing], len(listing) <= most
        if self.reader.mounts.get(folder) == "autofs" and len(paths) > LISTED_ENTRIES:
            # To show the others would mount them all.
            paths, is_whole = [path for path in self.reader.mounts if os.path.dirname(path) == folder], True
        reader.spend(budget, reader.cost(folder) * (len(paths) + 1) if is_whole else most // 10 + 1)
        return paths, is_whole

    def _sample(self, folder: str, has_listing: bool) -> set[str]:
        """Where the account's own folder is likely to be, in one that is too large or can't be listed."""
        paths, reader = set(self._leads.get(folder, ())), self.reader
        if paths or reader.room(GUESSES, folder) > 0:
            paths.update(os.path.join(folder, name) for name in self.start.names)
            reader.spend(GUESSES, reader.cost(folder) * len(self.start.names))
        listing = reader.scan(folder, reader.room(SUBFOLDERS, folder)) or [] if has_listing else []
        reader.spend(SUBFOLDERS, reader.cost(folder) * len(listing))
        with contextlib.suppress(OSError):
            paths.update(entry.path for entry in listing if entry.is_dir(follow_symlinks=False))
        return paths
