"""Works out what a sandbox shows: all of the node, less what is named or found to be private.

A tree of the account's own may gain a private file at any moment. So it is shown entry by entry, as it is
now, or covered whole if that would take too many mounts. Other folders are searched as far as a budget goes.

It runs in a process of its own, and gives up on a network file system that doesn't answer.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import os
import stat
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dirac_wms.pilot.host import procfs
from dirac_wms.pilot.isolation.rules import (
    COVER,
    IF_PUBLIC,
    LISTED,
    READ,
    SOFTWARE,
    WRITE,
    folders_above,
    is_within,
    kind_at,
    mount_table,
)

# What a folder is to the account: part of a tree of its own, else one that it can write to, or neither.
_OWN, _WRITABLE, _OTHER = range(3)
# Of a folder that is beyond those budgets, the subfolders are looked at, and the names that are likely.
_SUBFOLDERS, _GUESSES = 3, 4
_BUDGETS = {_OWN: 30_000, _WRITABLE: 30_000, _OTHER: 8_000, _SUBFOLDERS: 30_000, _GUESSES: 15_000}
_FOLDER_ENTRIES = 5_000
_NETWORK_ENTRY_COST = 5
_LONGEST_SECONDS = 10.0
_STALL_SECONDS = 2.0
# Each of these costs a mount.
_OWN_TREES_ENTRIES, _COVERS_IN_A_FOLDER, _UNFINISHED_COVERS = 500, 200, 32
_LISTED_ENTRIES, _ALL_LISTED_ENTRIES, _NEIGHBOURS = 64, 128, 256
_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay", "squashfs", "rootfs")
_MOST_LINKS = 40
_LISTENING, _DATAGRAMS = "00010000", "0002"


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


def survey(minds_abstract_sockets: bool, **start: Any) -> dict[str, Any]:
    """Given the fields of a Start, it returns those of a View."""
    mounts = {point: kind for point, (kind, _) in mount_table().items()}
    stalled: list[str] = []
    while True:
        walk = _Walk(Start(**start), mounts, stalled)
        thread = threading.Thread(target=walk.run, daemon=True)
        thread.start()
        while thread.is_alive():
            before = walk.at
            thread.join(_STALL_SECONDS)
            point = walk.mount_of(before)
            if thread.is_alive() and walk.at is before and mounts.get(point) not in _LOCAL and point != "/":
                stalled.append(point)
                break
        else:
            if not walk.found:
                raise OSError("the survey of the node's folders failed")
            return {**walk.found, "abstract_socket": _abstract_socket() if minds_abstract_sockets else ""}


def _sockets() -> list[list[str]]:
    """The Unix sockets that have a name. Field 3 has the flags, 4 the type, 6 the inode and 7 the name."""
    rows = (line.split(None, 7) for line in os.fsdecode(procfs.read("/proc/net/unix")).split("\n")[1:])
    return [row for row in rows if row[7:]]


def _abstract_socket() -> str:
    """One on which a program of this account listens, such as a session's bus, other than a payload."""
    listening = {
        f"socket:[{row[6]}]": row[7]
        for row in _sockets()
        if row[7].startswith("@") and (row[3] == _LISTENING or row[4] == _DATAGRAMS)
    }
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if listening else ():
        if procfs.account(pid) == os.getuid() and not procfs.marked_folder(pid):
            with contextlib.suppress(OSError):
                for number in os.listdir(f"/proc/{pid}/fd"):
                    if name := listening.get(procfs.open_path(pid, f"fd/{number}")):
                        return name
    return ""


class _Walk:
    """It goes breadth first, and each folder's siblings get equal shares of the effort."""

    def __init__(self, start: Start, mounts: Mapping[str, str], stalled: Sequence[str]) -> None:
        self.at = "/"  # what it waits for
        self.found: dict[str, Any] = {}
        self._start = start
        self._mounts = mounts
        self._stalled = list(stalled)
        self._uid, self._groups = os.geteuid(), {os.getegid(), *os.getgroups()}
        self._left = {budget: entries * start.is_thorough for budget, entries in _BUDGETS.items()}
        self._deadline = time.monotonic() + _LONGEST_SECONDS
        self._rules = dict.fromkeys(stalled, COVER)
        self._links: dict[str, str] = {}
        self._files: set[str] = set()  # the covers that aren't folders
        self._shared: list[str] = []
        self._first: set[str] = set()  # the folders that are read whatever the budget
        self._leads: dict[str, set[str]] = {}  # by folder, the entries that are looked at in any case
        self._statuses: dict[str, os.stat_result] = {}  # of the folders that were visited
        self._contents: dict[str, dict[str, os.stat_result]] = {}  # what is public, of those read to the end
        self._unlistable: dict[str, dict[str, os.stat_result]] = {}  # what is known to be public in each
        self._trees: dict[str, list[str]] = {}  # the account's own folders, by the topmost
        self._sizes: dict[str, int] = {}  # of those trees, in entries to show
        self._unfinished: set[str] = set()
        # The inverse of its share, the path, the tree that its parent is in, and whether it was named.
        self._queue: list[tuple[int, str, str, bool]] = []

    def mount_of(self, path: str) -> str:
        return next((each for each in (path, *folders_above(path)) if each in self._mounts), "/")

    def run(self) -> None:
        start = self._start
        for path, kind in start.given:
            self._take(path, kind)
        named = set(self._rules)
        for path in (path for path in named if self._rules[path] == READ):
            # Root's secrets are in /etc, so all of that comes first.
            heapq.heappush(self._queue, (0 if (self._uid, path) == (0, "/etc") else 1, path, "", True))
        self._rules["/"] = READ
        self._try_mounts()
        # What an automounter adds later would be writable, and even to cover a dead mount may hang.
        automounts = [point for point, kind in self._mounts.items() if kind == "autofs"]
        needed = ["/", *automounts, *map(os.path.dirname, self._stalled), *["/etc"] * (self._uid == 0)]
        self._shared = [self._resolve(path) or path for path in start.shared]
        neighbourhood = self._resolve(start.neighbourhood) or "/"
        self._first = {*needed, neighbourhood}
        # What is private is often beside the installation or the agent's files.
        self._follow([*self._first, *named, *self._shared, *self._used_paths()])
        self._visit(1, "/", "", False)
        while self._queue:
            self._visit(*heapq.heappop(self._queue))
        if len(self._contents.get(neighbourhood, ())) <= _NEIGHBOURS:
            needed.append(neighbourhood)
        self._rules = {path: READ if kind == SOFTWARE else kind for path, kind in self._rules.items()}
        own = self._admit_trees()
        given_up = self._cover_unfinished()
        self._cover_sockets()
        narrowed = self._narrow_unlistable(own)
        entries = self._list([*needed, *narrowed], own)
        self._rules = {
            path: kind for path, kind in self._rules.items() if path in named or self._counts(path)
        }
        stamps = {folder: self._statuses[folder].st_ctime_ns for folder in self._fixed_folders()}
        self.found = {
            "rules": self._rules,
            "named": named,
            "links": self._links,
            "files": self._files & self._rules.keys(),
            "marks": {path: (status.st_ino, status.st_mode) for path, status in entries.items()},
            "replaceable": {path for path in entries if self._is_replaceable(path)},
            "contents": {folder: self._inodes(folder) for folder in stamps},
            "stamps": stamps,
            "is_remote": any(
                self._mounts.get(self.mount_of(path)) not in _LOCAL for path in (*stamps, *entries)
            ),
            "given_up": sorted([*given_up, *narrowed, *self._stalled]),
        }

    def _used_paths(self) -> Iterator[str]:
        """Where the leads end, and the links at the top of the home."""
        paths = list(self._start.leads)
        for home in filter(None, (self._resolve(home, {}) for home in self._start.homes)):
            paths += [entry.path for entry in self._scan(home, _FOLDER_ENTRIES) or () if entry.is_symlink()]
        for path in paths if self._start.is_thorough else ():
            if kind_at(path, self._rules) != SOFTWARE and time.monotonic() < self._deadline:
                yield self._resolve(path, {}) or "/"

    def _follow(self, paths: Iterable[str]) -> None:
        for path in paths:
            for folder in folders_above(path):
                self._leads.setdefault(folder, set()).add(path)
                path = folder

    def _is_surveyed(self, path: str) -> bool:
        return kind_at(path, self._rules) == READ

    def _try_mounts(self) -> None:
        """Every one that is shown, however deep it lies, since a sandbox must make each read-only."""
        for point, kind in self._mounts.items():
            if kind not in _LOCAL and self._is_surveyed(point):
                self.at = point
                try:
                    os.lstat(point)
                except (PermissionError, FileNotFoundError):
                    pass
                except OSError:
                    self._stalled.append(point)
                    self._rules[point] = COVER

    def _counts(self, path: str) -> bool:
        """What lies under a cover needs none, and nor does a file that is left out of a list."""
        above = kind_at(os.path.dirname(path), self._rules)
        return self._rules[path] != COVER or not (above == COVER or (above == LISTED and path in self._files))

    def _fixed_folders(self) -> list[str]:
        """Those of which a sandbox goes on showing the entries that they had when it was made."""
        fixed = {path for path, kind in self._rules.items() if kind == LISTED}
        if self._start.grants_entries:
            withheld = (path for path, kind in self._rules.items() if kind in (COVER, LISTED))
            above = {folder for path in withheld for folder in folders_above(path)}
            fixed.update(filter(self._is_surveyed, above))
        return sorted(fixed & self._statuses.keys())

    def _inodes(self, folder: str) -> dict[str, int]:
        """Where the entries aren't known, every change counts."""
        if folder not in self._contents:
            return {folder: self._statuses[folder].st_ctime_ns}
        return {path: status.st_ino for path, status in self._contents[folder].items()}

    def _is_replaceable(self, path: str) -> bool:
        """By another account."""
        above = self._statuses.get(os.path.dirname(path))
        if not above or above.st_uid != self._uid:
            return True
        return bool(
            above.st_mode & (stat.S_IWOTH | stat.S_IWGRP * (above.st_gid != self._start.personal_group))
        )

    def _take(self, path: str, kind: str) -> None:
        real = self._resolve(path)
        if real == "/" or not real:
            return
        status = os.lstat(real)
        if kind == IF_PUBLIC:
            if not self._is_private(status):
                self._rules.setdefault(real, READ)
            return
        # All that is in it is likely to be as private, and it was named.
        self._rules[real] = SOFTWARE if kind == READ and self._is_private(status) else kind
        if not stat.S_ISDIR(status.st_mode):
            self._files.add(real)

    def _resolve(self, path: str, noted: dict[str, str] | None = None) -> str:
        """Empty if it isn't there, or doesn't answer. The links on the way are shown, or put in `noted`."""
        real, steps, links = "/", path.split("/"), {}
        for _ in range(_MOST_LINKS):
            for index, step in enumerate(steps):
                self.at = onward = os.path.normpath(os.path.join(real, step))
                if any(is_within(onward, point) for point in self._stalled):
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
                (self._links if noted is None else noted).update(links)
                return real
        return ""

    def _visit(self, dilution: int, folder: str, tree: str, is_named: bool) -> None:
        self.at = folder
        try:
            status = os.lstat(folder)
        except OSError:
            return
        if not stat.S_ISDIR(status.st_mode) or self._sizes.get(tree, 0) > _OWN_TREES_ENTRIES:
            return
        self._statuses[folder] = status
        can_write, is_owned = self._can_write(status), self._uid in (0, status.st_uid)
        is_exempt = is_named or folder == "/" or self._mounts.get(folder) == "autofs"
        # A sticky folder, such as /scratch, is for everybody's own files.
        is_own = is_owned or (can_write and bool(status.st_mode & stat.S_ISVTX))
        is_own = is_own and not is_exempt and not self._is_shared(folder)
        tree = (tree if tree and is_owned else folder) if is_own else ""
        paths, is_whole = self._read(folder, _OWN if is_own else _WRITABLE if can_write else _OTHER)
        if not is_whole and can_write and not is_exempt:
            self._unfinished.add(tree or folder)
            self._sizes.update({tree: _OWN_TREES_ENTRIES + 1} if tree else {})
            return
        if not is_whole and not os.access(folder, os.X_OK):
            return
        entries = self._look_at(paths if is_whole else self._sample(folder, has_listing=bool(paths)))
        private = {
            path for path, each in entries.items() if path not in self._rules and self._is_private(each)
        }
        public = {path: each for path, each in entries.items() if path not in private}
        self._rules.update(dict.fromkeys(private, COVER))
        self._files.update(path for path in private if not stat.S_ISDIR(entries[path].st_mode))
        if is_whole:
            self._contents[folder] = public
        elif not os.access(folder, os.R_OK):
            self._unlistable[folder] = public
        if top := tree or (folder if len(private) > _COVERS_IN_A_FOLDER and folder != "/" else ""):
            self._trees.setdefault(top, []).append(folder)
            self._sizes[top] = self._sizes.get(top, 1) + (len(public) if is_whole else _OWN_TREES_ENTRIES)
        inner = [
            path for path, each in public.items() if stat.S_ISDIR(each.st_mode) and path not in self._rules
        ]
        for path in inner:
            share = dilution * (1 if os.path.basename(path) in self._start.names else len(inner) + 1)
            share = min(share, 1) if path in self._leads.get(folder, ()) else share
            heapq.heappush(self._queue, (share, path, tree if is_owned else "", is_named))

    def _read(self, folder: str, budget: int) -> tuple[list[str], bool]:
        """Its entries, and whether those are all."""
        most = _FOLDER_ENTRIES if folder in self._first else min(_FOLDER_ENTRIES, self._room(budget, folder))
        if most <= 0 or (listing := self._scan(folder, most + 1)) is None:
            return [], False
        paths, is_whole = [entry.path for entry in listing], len(listing) <= most
        if self._mounts.get(folder) == "autofs" and len(paths) > _LISTED_ENTRIES:
            # To show the others would mount them all.
            paths, is_whole = [path for path in self._mounts if os.path.dirname(path) == folder], True
        self._left[budget] -= self._cost(folder) * (len(paths) + 1) if is_whole else most // 10 + 1
        return paths, is_whole

    def _sample(self, folder: str, has_listing: bool) -> set[str]:
        """Where the account's own folder is likely to be, in one that is too large or can't be listed."""
        paths = set(self._leads.get(folder, ()))
        if paths or self._room(_GUESSES, folder) > 0:
            paths.update(os.path.join(folder, name) for name in self._start.names)
            self._left[_GUESSES] -= self._cost(folder) * len(self._start.names)
        listing = self._scan(folder, self._room(_SUBFOLDERS, folder)) or [] if has_listing else []
        self._left[_SUBFOLDERS] -= self._cost(folder) * len(listing)
        with contextlib.suppress(OSError):
            paths.update(entry.path for entry in listing if entry.is_dir(follow_symlinks=False))
        return paths

    def _cost(self, folder: str) -> int:
        return 1 if self._mounts.get(self.mount_of(folder), "rootfs") in _LOCAL else _NETWORK_ENTRY_COST

    def _room(self, budget: int, folder: str) -> int:
        """In entries of that folder."""
        is_spent = self._left[budget] <= 0 or time.monotonic() > self._deadline
        return 0 if is_spent else self._left[budget] // self._cost(folder)

    def _scan(self, folder: str, most: int) -> list[os.DirEntry[str]] | None:
        self.at, entries = folder, []
        try:
            with os.scandir(folder) as listing:
                for entry in itertools.islice(listing, most):
                    self.at = entry.path
                    entries.append(entry)
        except OSError:
            return None
        return entries

    def _look_at(self, paths: Iterable[str]) -> dict[str, os.stat_result]:
        entries = {}
        for path in paths:
            if self._rules.get(path) != COVER:
                self.at = path
                with contextlib.suppress(OSError):
                    entries[path] = os.lstat(path)
        return entries

    def _is_shared(self, folder: str) -> bool:
        return any(is_within(folder, each) for each in self._shared)

    def _can_write(self, status: os.stat_result) -> bool:
        writers = stat.S_IWOTH | (stat.S_IWGRP if status.st_gid in self._groups else 0)
        return self._uid in (0, status.st_uid) or bool(status.st_mode & writers)

    def _is_private(self, status: os.stat_result) -> bool:
        """A read-only mount doesn't keep a payload from a socket or a FIFO."""
        if stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode):
            return True
        public = stat.S_IROTH | (stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else 0)
        is_the_accounts = status.st_uid == self._uid or status.st_gid == self._start.personal_group
        return is_the_accounts and status.st_mode & public != public

    def _admit_trees(self) -> list[str]:
        """The folders of those that there is room for, the smallest first. The others count as unfinished."""
        admitted, room = [], _OWN_TREES_ENTRIES
        for top in sorted(self._sizes, key=lambda top: (self._sizes[top], top)):
            if (room := room - self._sizes[top]) < 0:
                self._unfinished.add(top)
            else:
                admitted += self._trees[top]
        return admitted

    def _cover_unfinished(self) -> list[str]:
        """Where there are many, the folders above them stand in. Returns the topmost."""
        covers = self._unfinished
        for depth in range(max((path.count("/") for path in covers), default=0), 1, -1):
            if len(covers) > _UNFINISHED_COVERS:
                above = {path: os.path.dirname(path) for path in covers if path.count("/") == depth}
                covers = {path if above.get(path, "/") in self._rules else above[path] for path in covers}
        self._rules.update(dict.fromkeys(covers, COVER))
        return [path for path in covers if covers.isdisjoint(folders_above(path))]

    def _cover_sockets(self) -> None:
        """Wherever they are, since a server may trust the account that connects."""
        for path in {row[7] for row in _sockets()}:
            is_shown = path[0] == "/" and kind_at(path, self._rules) == READ
            if is_shown and (real := self._resolve(path)) and kind_at(real, self._rules) == READ:
                folder = os.path.dirname(real)
                if folder.startswith("/var/") and folder.count("/") > 2:
                    # A server that starts again makes a new socket there.
                    self._rules.setdefault(folder, COVER)
                else:
                    self._rules.setdefault(real, COVER)
                    self._files.add(real)

    def _narrow_unlistable(self, own: Sequence[str]) -> list[str]:
        """Those that hold something of the account's may hold more, so only what was found there is shown."""
        found = [*own, *(path for path, kind in self._rules.items() if kind in (COVER, WRITE))]
        above = {folder for path in found for folder in folders_above(path)} & self._unlistable.keys()
        narrowed = [folder for folder in above if self._is_surveyed(folder) and not self._is_shared(folder)]
        self._contents.update({folder: self._unlistable[folder] for folder in narrowed})
        return narrowed

    def _list(self, needed: Sequence[str], own: Sequence[str]) -> dict[str, os.stat_result]:
        """Fixes the entries of those folders, and of small ones where something private is likely to be made.

        Returns the entries that have to stay as they are for as long as the view is used.
        """
        holders = {os.path.dirname(path) for path, kind in self._rules.items() if kind == COVER}
        writable = {path for path, status in self._statuses.items() if self._can_write(status)}
        tops = {path for path in writable if os.path.dirname(path) not in writable}
        likely = sorted(holders | tops, key=lambda path: (path.count("/"), path))
        shown = {*filter(self._is_surveyed, self._contents.keys() & {*needed, *own, *likely})}
        fixed, room = {*needed, *own} & shown, _ALL_LISTED_ENTRIES
        for folder in likely:
            if folder in shown - fixed and len(self._contents[folder]) <= min(room, _LISTED_ENTRIES):
                room -= len(self._contents[folder])
                fixed.add(folder)
        watched = {}
        for folder in itertools.filterfalse(self._is_shared, sorted(fixed)):
            self._rules[folder], watched[folder] = LISTED, self._statuses[folder]
            for path, status in self._contents[folder].items():
                if stat.S_ISLNK(status.st_mode):
                    with contextlib.suppress(OSError):
                        self._links[path] = os.readlink(path)
                elif self._rules.setdefault(path, READ) == READ and (folder in own or folder not in needed):
                    watched[path] = status
        return watched
