"""Works out what a sandbox shows: all of the node, less what is named or found to be private.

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
from collections.abc import Mapping, Sequence
from typing import Any

from dirac_wms.pilot import procfs
from dirac_wms.pilot.isolation.rules import (
    COVER,
    IF_PUBLIC,
    LISTED,
    READ,
    SOFTWARE,
    folders_above,
    is_within,
    kind_at,
    mount_table,
)

# How many entries are looked at, in folders that the account owns or can write to, and in the others.
_OWN_ENTRIES, _OTHER_ENTRIES = 30_000, 8_000
_FOLDER_ENTRIES = 5_000
_NETWORK_ENTRY_COST = 5
_LONGEST_SECONDS = 10.0
_STALL_SECONDS = 2.0
# Each of these costs a mount.
_LISTED_ENTRIES, _ALL_LISTED_ENTRIES, _COVERS_IN_A_FOLDER, _UNFINISHED_COVERS = 64, 128, 200, 32
_NEIGHBOURS = 256
_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay", "squashfs", "rootfs")
_MOST_LINKS = 40
_LISTENING, _DATAGRAMS = "00010000", "0002"


def survey(
    given: Sequence[tuple[str, str]],
    shared: Sequence[str],
    neighbourhood: str,
    is_thorough: bool,
    minds_abstract_sockets: bool,
    grants_entries: bool,
) -> dict[str, Any]:
    """`given` are paths with their kinds, of which later ones overrule. Returns the fields of a View.

    Payloads may write in `shared`. Other pilots' folders may appear in `neighbourhood`. With
    `grants_entries`, as under Landlock, every folder above a cover is shown entry by entry.
    """
    mounts = {point: kind for point, (kind, _) in mount_table().items()}
    stalled: list[str] = []
    while True:
        walk = _Walk(mounts, stalled, is_thorough)
        thread = threading.Thread(
            target=walk.run, args=(given, shared, neighbourhood, grants_entries), daemon=True
        )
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

    def __init__(self, mounts: Mapping[str, str], stalled: Sequence[str], is_thorough: bool) -> None:
        self.at = "/"  # what it waits for
        self.found: dict[str, Any] = {}
        self._mounts = mounts
        self._stalled = list(stalled)
        self._uid, self._groups = os.geteuid(), {os.getegid(), *os.getgroups()}
        self._left = {True: _OWN_ENTRIES * is_thorough, False: _OTHER_ENTRIES * is_thorough}
        self._deadline = time.monotonic() + _LONGEST_SECONDS
        self._rules = dict.fromkeys(stalled, COVER)
        self._links: dict[str, str] = {}
        self._files: set[str] = set()  # the covers that aren't folders
        self._contents: dict[str, dict[str, os.stat_result]] = {}
        self._stamps: dict[str, int] = {}
        self._own_tops: list[str] = []
        self._mostly_private: list[str] = []
        self._crowded: list[str] = []  # with too much that is private, and too much that is not
        self._unfinished: set[str] = set()
        # The inverse of its share, the path, whether its parent is the account's, and whether it was named.
        self._queue: list[tuple[int, str, bool, bool]] = []

    def mount_of(self, path: str) -> str:
        return next((each for each in (path, *folders_above(path)) if each in self._mounts), "/")

    def run(
        self,
        given: Sequence[tuple[str, str]],
        shared: Sequence[str],
        neighbourhood: str,
        grants_entries: bool,
    ) -> None:
        for path, kind in given:
            self._take(path, kind)
        named = set(self._rules)
        self._queue = [(1, path, False, True) for path in sorted(named) if self._rules[path] == READ]
        self._rules["/"] = READ
        self._try_mounts()
        # What an automounter adds later would be writable, and even to cover a dead mount may hang.
        automounts = [point for point, kind in self._mounts.items() if kind == "autofs"]
        needed = ["/", *automounts, *map(os.path.dirname, self._stalled)]
        neighbourhood = self._resolve(neighbourhood) or "/"
        self._visit_first([*needed, neighbourhood, *sorted(map(os.path.dirname, named))], named)
        if len(self._contents.get(neighbourhood, ())) <= _NEIGHBOURS:
            needed.append(neighbourhood)
        while self._queue:
            self._visit(*heapq.heappop(self._queue))
        self._rules = {path: READ if kind == SOFTWARE else kind for path, kind in self._rules.items()}
        given_up = self._cover_unfinished()
        self._cover_sockets()
        inodes = self._pin([self._resolve(path) or path for path in shared], needed)
        self._rules = {
            path: kind for path, kind in self._rules.items() if path in named or self._counts(path)
        }
        fixed = self._fixed_folders(grants_entries)
        stamps = {folder: self._stamps[folder] for folder in fixed}
        self.found = {
            "rules": self._rules,
            "named": named,
            "links": self._links,
            "files": self._files & self._rules.keys(),
            "contents": {folder: self._public_inodes(folder) for folder in fixed},
            "inodes": inodes,
            "stamps": stamps,
            "is_remote": any(self._mounts.get(self.mount_of(path)) not in _LOCAL for path in stamps),
            "given_up": sorted([*given_up, *self._crowded, *self._stalled]),
        }

    def _visit_first(self, folders: Sequence[str], named: set[str]) -> None:
        """However deep they lie: what is private is often beside the installation or the agent's files."""
        shown = [path for path in named if self._rules[path] == READ]
        for folder in dict.fromkeys(folders):
            for step in reversed([folder, *folders_above(folder)][:-1]):
                if step not in self._rules and self._is_surveyed(step):
                    self.at = step
                    with contextlib.suppress(OSError):
                        self._rules.update({step: COVER} if self._is_private(os.lstat(step)) else {})
            if self._is_surveyed(folder):
                self._visit(1, folder, False, any(is_within(folder, path) for path in shown))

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
        """A file that is left out of a list needs no cover."""
        is_covered_file = path in self._files and self._rules[path] == COVER
        return not is_covered_file or self._rules.get(os.path.dirname(path)) != LISTED

    def _fixed_folders(self, grants_entries: bool) -> list[str]:
        """Those of which a sandbox goes on showing the entries that they had when it was made."""
        fixed = {path for path, kind in self._rules.items() if kind == LISTED}
        if grants_entries:
            covers = (path for path, kind in self._rules.items() if kind == COVER)
            above = {folder for path in covers for folder in folders_above(path)}
            fixed.update(folder for folder in above if kind_at(folder, self._rules) == READ)
        return sorted(fixed & self._stamps.keys())

    def _public_inodes(self, folder: str) -> dict[str, int]:
        return {
            path: each.st_ino for path, each in self._contents[folder].items() if not self._is_private(each)
        }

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

    def _resolve(self, path: str) -> str:
        """Notes the links on the way. Empty if it isn't there, or doesn't answer."""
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
                self._links.update(links)
                return real
        return ""

    def _visit(self, dilution: int, folder: str, is_in_own: bool, is_named: bool) -> None:
        if folder in self._contents:
            return
        self.at = folder
        try:
            status = os.lstat(folder)
        except OSError:
            return
        is_own = self._is_own(status)
        if not stat.S_ISDIR(status.st_mode):
            return
        if is_own and not is_in_own:
            self._own_tops.append(folder)
        # Root owns the site's software too, which is never covered for its size.
        must_finish = is_own and not is_named and self._uid != 0 and folder != "/"
        if (entries := self._read(folder, is_own)) is None:
            self._unfinished.update([folder] if must_finish else [])
            return
        self._contents[folder], self._stamps[folder] = entries, status.st_ctime_ns
        fresh = {path: each for path, each in entries.items() if path not in self._rules}
        private = {path for path, each in fresh.items() if self._is_private(each)}
        if len(private) > _LISTED_ENTRIES and folder != "/":
            if len(entries) - len(private) <= _LISTED_ENTRIES:
                self._mostly_private.append(folder)
            elif len(private) > _COVERS_IN_A_FOLDER:
                self._rules[folder] = COVER
                self._crowded.append(folder)
                return
        self._rules.update(dict.fromkeys(private, COVER))
        self._files.update(path for path in private if not stat.S_ISDIR(fresh[path].st_mode))
        inner = [path for path, each in fresh.items() if stat.S_ISDIR(each.st_mode) and path not in private]
        for path in inner:
            heapq.heappush(self._queue, (dilution * (len(inner) + 1), path, is_own, is_named))

    def _read(self, folder: str, is_own: bool) -> dict[str, os.stat_result] | None:
        """None if that is beyond the budget, or not allowed."""
        cost = 1 if self._mounts.get(self.mount_of(folder), "rootfs") in _LOCAL else _NETWORK_ENTRY_COST
        most = _FOLDER_ENTRIES if folder == "/" else min(_FOLDER_ENTRIES, self._left[is_own] // cost)
        if most <= 0 or (time.monotonic() > self._deadline and folder != "/"):
            return None
        try:
            with os.scandir(folder) as listing:
                paths = [entry.path for entry in itertools.islice(listing, most + 1)]
        except OSError:
            return None
        if len(paths) > most:
            self._left[is_own] -= most // 10 + 1
            return None
        if self._mounts.get(folder) == "autofs" and len(paths) > _LISTED_ENTRIES:
            # To show the others would mount them all.
            paths = [path for path in paths if path in self._mounts]
        self._left[is_own] -= cost * (len(paths) + 1)
        entries = {}
        for path in paths:
            if self._rules.get(path) != COVER:
                self.at = path
                with contextlib.suppress(OSError):
                    entries[path] = os.lstat(path)
        return entries

    def _is_own(self, status: os.stat_result) -> bool:
        writers = stat.S_IWOTH | (stat.S_IWGRP if status.st_gid in self._groups else 0)
        return status.st_uid == self._uid or bool(status.st_mode & writers)

    def _is_private(self, status: os.stat_result) -> bool:
        """A read-only mount doesn't keep a payload from a socket or a FIFO."""
        if stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode):
            return True
        public = stat.S_IROTH | (stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else 0)
        return status.st_uid == self._uid and status.st_mode & public != public

    def _cover_unfinished(self) -> set[str]:
        """Where there are many, the folders above them stand in."""
        covers = self._unfinished
        while len(covers) > _UNFINISHED_COVERS and (depth := max(path.count("/") for path in covers)) > 1:
            covers = {os.path.dirname(path) if path.count("/") == depth else path for path in covers}
        covers -= self._rules.keys()
        self._rules.update(dict.fromkeys(covers, COVER))
        return covers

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

    def _pin(self, shared: Sequence[str], needed: Sequence[str]) -> dict[str, int]:
        """Fixes the entries of folders where something private is likely to be made or replaced.

        Returns the inodes of those entries, since each could be swapped for a link before it is shown.
        """
        holders = {os.path.dirname(path) for path, kind in self._rules.items() if kind == COVER}
        likely = sorted({*holders, *self._own_tops}, key=lambda path: (path.count("/"), path))
        inodes, room = {}, _ALL_LISTED_ENTRIES
        for folder in dict.fromkeys([*needed, *self._mostly_private, *likely]):
            entries = self._contents.get(folder)
            is_shown = bool(folder) and kind_at(folder, self._rules) == READ
            if entries is None or not is_shown or any(is_within(folder, each) for each in shared):
                continue
            if folder not in needed and folder not in self._mostly_private:
                if len(entries) > min(room, _LISTED_ENTRIES):
                    continue
                room -= len(entries)
            self._rules[folder] = LISTED
            for path, status in entries.items():
                if stat.S_ISLNK(status.st_mode):
                    with contextlib.suppress(OSError):
                        self._links[path] = os.readlink(path)
                elif self._rules.setdefault(path, READ) == READ and folder not in needed:
                    inodes[path] = status.st_ino
        return {path: inode for path, inode in inodes.items() if self._rules[path] == READ}
