"""Turns the view of the node into what one sandbox is made from."""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dirac_wms.pilot.isolation import landlock, namespaces
from dirac_wms.pilot.isolation.namespaces import Mount
from dirac_wms.pilot.isolation.rules import (
    COVER,
    DEVICES,
    LISTED,
    READ,
    SERVICE,
    TEMPORARY,
    WRITE,
    folders_above,
    is_within,
    kind_at,
)
from dirac_wms.pilot.isolation.view import View

# In a sandbox's folder: what stands in for /tmp and the like, and what covers a folder or a file.
SYSTEM_FOLDER, CLOSED_FOLDER, CLOSED_FILE = "system", "closed", "closed-file"

_GPU_DEVICES = ("/dev/nvidia*", "/dev/kfd", "/dev/dri")
# Root may write these with no capability.
_ROOTS_CONTROLS = ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs", "/proc/acpi")
_SHOWN = (READ, WRITE, SERVICE)


class Needs(NamedTuple):
    """What a payload gets beside its own folders."""

    has_gpus: bool = False
    writable: Sequence[str] = ()
    readable: Sequence[str] = ()
    links: Mapping[str, str] = {}  # with their targets


class Plan:
    """`root` is the sandbox's folder, of which payloads may change `own`. Making it may block."""

    def __init__(self, view: View, root: str, needs: Needs) -> None:
        self._root = root
        self._files = view.files
        writable = [os.path.realpath(path) for path in needs.writable if os.path.exists(path)]
        self.rules = {
            path: kind
            for path, kind in view.rules.items()
            if path in view.named or not any(is_within(path, folder) for folder in writable)
        }
        for folder in {each for path in writable for each in folders_above(path)} if view.mapped else ():
            # On an id-mapped mount it would bar the way.
            if kind_at(folder, self.rules) == READ and not os.stat(folder).st_mode & stat.S_IXOTH:
                self.rules[folder] = COVER
        self.rules.update(dict.fromkeys([root, *needs.readable], READ))
        self.rules.update(dict.fromkeys([f"{root}/own", *writable], WRITE))
        # Where id-mapped copies of what is shown are mounted first. No sandbox shows that folder.
        self.copies_folder = f"{os.path.dirname(root)}/id-mapped"
        mapped = sorted(path for path in view.mapped - {*needs.readable} if self.rules.get(path) == READ)
        self.copies = {path: f"{self.copies_folder}/{number}" for number, path in enumerate(mapped)}
        self._links = {**view.links, **needs.links}
        patterns = ("/dev/fuse", *(_GPU_DEVICES if needs.has_gpus else ()))
        self._devices = [path for pattern in patterns for path in glob.glob(pattern)]
        self._private = [place for place in TEMPORARY if self.rules.get(place) == COVER]

    @property
    def temporary(self) -> list[str]:
        """The places where a sandbox of namespaces has a folder of its own."""
        return self._private

    def stand_in(self, place: str) -> str:
        return f"{self._root}/{SYSTEM_FOLDER}/{TEMPORARY[place]}"

    def mounts(self) -> list[Mount]:
        """Deeper ones come later, so a covered folder can have a shown one inside, and the reverse."""
        links = [
            (namespaces.LINK, target, path)
            for path, target in self._links.items()
            if kind_at(os.path.dirname(path), self.rules) not in _SHOWN and os.path.dirname(path) != "/dev"
        ]
        shown = [path for path, kind in self.rules.items() if kind != COVER]
        passed = {folder for path in (*shown, *(link[2] for link in links)) for folder in folders_above(path)}
        made = {place: (what, source, place) for what, source, place in (*self._by_rule(passed), *links)}
        made["/proc"], made["/dev"] = (namespaces.PROC, "", "/proc"), (namespaces.DEV, "", "/dev")
        made.update({path: (namespaces.DEVICE, path, path) for path in self._devices})
        if os.geteuid() == 0:
            controls = filter(os.path.exists, _ROOTS_CONTROLS)
            made.update({path: (namespaces.READ_ONLY, path, path) for path in controls})
        for place in self._private:
            is_memory = place == "/dev/shm"
            made[place] = (
                (namespaces.TMPFS, "", place)
                if is_memory
                else (namespaces.WRITABLE, self.stand_in(place), place)
            )
            # As mount points, the folders on the way to what is shown there can't be moved or written in.
            for folder in passed - made.keys():
                if os.path.dirname(folder) == place:
                    made[folder] = (namespaces.TMPFS, "", folder)
        return sorted(made.values(), key=lambda mount: mount[2].count("/"))

    def _by_rule(self, passed: set[str]) -> Iterator[Mount]:
        for path, kind in self.rules.items():
            above = kind_at(os.path.dirname(path), self.rules)
            # A copy has no mounts below it, and other rights than its original.
            is_as_above = kind == above != LISTED and not (self.copies and kind == READ)
            if path == "/" or is_as_above or (kind == COVER and above == LISTED):
                continue
            if kind in _SHOWN:
                what = namespaces.WRITABLE if kind == WRITE else namespaces.READ_ONLY
                yield what, self.copies.get(path, path), path
            elif kind == LISTED or path in passed:
                yield namespaces.TMPFS, "", path
            else:
                # An empty folder could pass for one that holds no data.
                closed = CLOSED_FILE if path in self._files else CLOSED_FOLDER
                yield namespaces.READ_ONLY, f"{self._root}/{closed}", path

    def for_landlock(self, fifos: Sequence[str]) -> Mapping[str, str]:
        """There a right to write holds for FIFOs too: those of the logs and the steps, and `fifos`."""
        devices = [*DEVICES, *self._devices, *fifos]
        return {
            **self.rules,
            "/proc": READ,
            self.stand_in("/dev/shm"): WRITE,
            self._root: landlock.USE,
            **dict.fromkeys(devices, landlock.USE),
        }
