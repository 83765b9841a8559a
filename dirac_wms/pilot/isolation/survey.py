"""Works out what a sandbox shows: all of the node, less what is named or found to be private.

A tree of the account's own may gain a private file at any moment. So it is shown entry by entry, as it is
now, or covered whole if that would take too many mounts. What the walk has left unfinished is covered too.

It runs in a process of its own, and gives up on a network file system that doesn't answer.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

from dirac_wms.pilot.isolation import id_mapping, sockets
from dirac_wms.pilot.isolation.folder_reader import FolderReader
from dirac_wms.pilot.isolation.rules import (
    COVER,
    LISTED,
    READ,
    SOFTWARE,
    UNSEARCHED,
    WRITE,
    folders_above,
    kind_at,
    mount_table,
)
from dirac_wms.pilot.isolation.walk import COVERS_IN_A_FOLDER, LISTED_ENTRIES, OWN_TREES_ENTRIES, Start, Walk

_STALL_SECONDS = 2.0
# Each of these costs a mount.
_UNFINISHED_COVERS, _ALL_LISTED_ENTRIES = 32, 128
# Each of these is looked at before a job starts.
_WATCHED_FOLDERS = 256


def survey(minds_abstract_sockets: bool, **start: Any) -> dict[str, Any]:
    """Given the fields of a Start, it returns those of a View."""
    mounts = {point: kind for point, (kind, _) in mount_table().items()}
    stalled: list[str] = []
    mapping = None
    if os.geteuid() == 0 and not start["grants_entries"]:
        with contextlib.suppress(OSError):
            mapping = id_mapping.open_mapping()
    while True:
        reader = FolderReader(mounts, stalled, start["is_thorough"])
        found: dict[str, Any] = {}
        walk = Walk(Start(**start), reader, mapping)
        thread = threading.Thread(target=_run, args=(walk, found), daemon=True)
        thread.start()
        while thread.is_alive():
            before = reader.at
            thread.join(_STALL_SECONDS)
            point = reader.mount_of(before)
            if thread.is_alive() and reader.at is before and not reader.is_local(point) and point != "/":
                stalled.append(point)
                break
        else:
            if not found:
                raise OSError("the survey of the node's folders failed")
            abstract_socket = sockets.abstract_of_account() if minds_abstract_sockets else ""
            return {**found, "abstract_socket": abstract_socket}


def _run(walk: Walk, found: dict[str, Any]) -> None:
    walk.run()
    found.update(_conclude(walk))


def _conclude(walk: Walk) -> dict[str, Any]:
    software = {path for path, kind in walk.rules.items() if kind == SOFTWARE}
    walk.rules = {path: READ if kind in (SOFTWARE, UNSEARCHED) else kind for path, kind in walk.rules.items()}
    own = _admit_trees(walk)
    given_up = _cover_unfinished(walk)
    _cover_sockets(walk)
    narrowed = _narrow_unlistable(walk, own)
    entries = _list(walk, [*walk.needed, *narrowed], own)
    walk.rules = {
        path: kind for path, kind in walk.rules.items() if path in walk.named or _counts(walk, path)
    }
    walk.statuses.update(walk.searched)
    contents = {folder: _inodes(walk, folder) for folder in _fixed_folders(walk)}
    contents = {**{folder: {} for folder in _folders_to_watch(walk, software)}, **contents}
    stamps = {folder: walk.statuses[folder].st_ctime_ns for folder in contents}
    mapped = _map(walk)
    return {
        "mapped": mapped,
        "rules": walk.rules,
        "named": walk.named,
        "links": walk.links,
        "files": walk.files & walk.rules.keys(),
        "marks": {path: (status.st_ino, status.st_mode) for path, status in entries.items()},
        "replaceable": {path for path in entries if _is_replaceable(walk, path)},
        "contents": contents,
        "stamps": stamps,
        "is_remote": not all(map(walk.reader.is_local, (*stamps, *entries))),
        "given_up": sorted({*given_up, *narrowed, *walk.reader.stalled, *walk.all_private}),
    }


def _admit_trees(walk: Walk) -> list[str]:
    """The folders of those that there is room for, the smallest first. The others count as unfinished."""
    admitted, left = [], OWN_TREES_ENTRIES
    for top in sorted(walk.sizes, key=lambda top: (walk.sizes[top], top)):
        if walk.sizes[top] > left:
            walk.unfinished.add(top)
        else:
            left -= walk.sizes[top]
            admitted += walk.trees[top]
    # These stay in view even if there is no room to fix their entries.
    sizes = {top: sum(len(walk.contents[each]) for each in walk.bound[top]) for top in walk.bound}
    for top in sorted(sizes, key=lambda top: (sizes[top], top)):
        if sizes[top] <= left:
            left -= sizes[top]
            admitted += walk.bound[top]
    return admitted


def _cover_unfinished(walk: Walk) -> list[str]:
    """Where there are many, the folders above them stand in. Returns the topmost."""
    covers = walk.unfinished
    for depth in range(max((path.count("/") for path in covers), default=0), 1, -1):
        if len(covers) > _UNFINISHED_COVERS:
            above = {path: os.path.dirname(path) for path in covers if path.count("/") == depth}
            covers = {path if above.get(path, "/") in walk.rules else above[path] for path in covers}
    # Even one that was named.
    counts = Counter(map(os.path.dirname, covers))
    covers |= {folder for folder, count in counts.items() if count > COVERS_IN_A_FOLDER} - {"/"}
    walk.rules.update(dict.fromkeys(covers, COVER))
    return [path for path in covers if covers.isdisjoint(folders_above(path))]


def _cover_sockets(walk: Walk) -> None:
    """Wherever they are, since a server may trust the account that connects."""
    for path in filter(walk.is_surveyed, sockets.paths()):
        if (real := walk.reader.resolve(path, walk.links)) and walk.is_surveyed(real):
            folder = os.path.dirname(real)
            if folder.startswith("/var/") and folder.count("/") > 2:
                # A server that starts again makes a new socket there.
                walk.rules.setdefault(folder, COVER)
            else:
                walk.rules.setdefault(real, COVER)
                walk.files.add(real)


def _narrow_unlistable(walk: Walk, own: Sequence[str]) -> list[str]:
    """Those that hold something of the account's may hold more, so only what was found there is shown."""
    found = [*own, *(path for path, kind in walk.rules.items() if kind in (COVER, WRITE))]
    above = {folder for path in found for folder in folders_above(path)} & walk.unlistable.keys()
    narrowed = [folder for folder in above if walk.is_surveyed(folder) and not walk.is_shared(folder)]
    walk.contents.update({folder: walk.unlistable[folder] for folder in narrowed})
    return narrowed


def _list(walk: Walk, needed: Sequence[str], own: Sequence[str]) -> dict[str, os.stat_result]:
    """Fixes the entries of those folders, and of small ones where something private is likely to be made.

    Returns the entries that have to stay as they are for as long as the view is used.
    """
    holders = {os.path.dirname(path) for path, kind in walk.rules.items() if kind == COVER}
    writable = {path for path, status in walk.statuses.items() if walk.can_write(path, status)}
    tops = {path for path in writable if os.path.dirname(path) not in writable}
    likely = sorted(holders | tops, key=lambda path: (path.count("/"), path))
    shown = {*filter(walk.is_surveyed, walk.contents.keys() & {*needed, *own, *likely})}
    fixed, room = {*needed, *own} & shown, _ALL_LISTED_ENTRIES
    for folder in likely:
        if folder in shown - fixed and len(walk.contents[folder]) <= min(room, LISTED_ENTRIES):
            room -= len(walk.contents[folder])
            fixed.add(folder)
    watched = {}
    for folder in itertools.filterfalse(walk.is_shared, sorted(fixed)):
        walk.rules[folder], watched[folder] = LISTED, walk.statuses[folder]
        for path, status in walk.contents[folder].items():
            if stat.S_ISLNK(status.st_mode):
                with contextlib.suppress(OSError):
                    walk.links[path] = os.readlink(path)
            elif walk.rules.setdefault(path, READ) == READ and (folder in own or folder not in needed):
                watched[path] = status
    return watched


def _counts(walk: Walk, path: str) -> bool:
    """What lies under a cover needs none, and nor does a file that is left out of a list."""
    above = kind_at(os.path.dirname(path), walk.rules)
    return walk.rules[path] != COVER or not (above == COVER or (above == LISTED and path in walk.files))


def _fixed_folders(walk: Walk) -> list[str]:
    """Those of which a sandbox goes on showing the entries that they had when it was made."""
    fixed = {path for path, kind in walk.rules.items() if kind == LISTED}
    if walk.start.grants_entries:
        withheld = (path for path, kind in walk.rules.items() if kind in (COVER, LISTED))
        above = {folder for path in withheld for folder in folders_above(path)}
        fixed.update(filter(walk.is_surveyed, above))
    return sorted(fixed & walk.statuses.keys())


def _folders_to_watch(walk: Walk, software: set[str]) -> list[str]:
    """Of those that are shown whole and may gain a private file, the ones that are cheap to look at."""
    found: list[str] = []
    for folder in sorted(walk.statuses, key=lambda path: (path.count("/"), path)):
        if len(found) == _WATCHED_FOLDERS:
            break
        top = next((each for each in (folder, *folders_above(folder)) if each in walk.named), "/")
        if top not in software and walk.can_write(folder, walk.statuses[folder]):
            is_cheap = walk.reader.is_local(folder) and not walk.is_shared(folder)
            found += [folder] * (is_cheap and walk.is_surveyed(folder))
    return found


def _inodes(walk: Walk, folder: str) -> dict[str, int]:
    """Where the entries aren't known, every change counts."""
    if folder not in walk.contents:
        return {folder: walk.statuses[folder].st_ctime_ns}
    return {path: status.st_ino for path, status in walk.contents[folder].items()}


def _is_replaceable(walk: Walk, path: str) -> bool:
    """By another account."""
    above = walk.statuses.get(os.path.dirname(path))
    if not above or above.st_uid != walk.uid:
        return True
    return bool(above.st_mode & (stat.S_IWOTH | stat.S_IWGRP * (above.st_gid != walk.start.personal_group)))


def _map(walk: Walk) -> set[str]:
    """The rules to show on such mounts. These bring no other mount along, so each gets a rule."""
    for point in filter(walk.is_surveyed, walk.reader.mounts):
        if walk.is_mapped(point) or walk.is_mapped(os.path.dirname(point)):
            walk.rules.setdefault(point, READ)
    return {path for path, kind in walk.rules.items() if kind == READ and walk.is_mapped(path)}
