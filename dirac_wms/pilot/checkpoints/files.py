"""Finds, reads and writes a checkpoint's files in a folder where the payload will run again.

Sealing would change that folder, so nothing here follows a link. A link is saved as a link.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable, Container, Iterator
from typing import IO, NamedTuple

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.host import safe_fs
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.wire.globs import Walk, depths_matched, is_glob
from dirac_wms.wire.sandbox import MAX_DEPTH, name_parts

FILE, FOLDER, LINK = "file", "folder", "link"
_KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}


class Member(NamedTuple):
    name: str  # in the job's folder
    kind: str
    mode: int
    size: int
    time_ns: int
    target: str  # of a link: its name in the job's folder, or an absolute path if it lies outside


class CheckpointFolder:
    """No process of the payload may be running. `check` is called often, and may raise to end the work."""

    def __init__(self, workspace: Workspace, check: Callable[[], object]) -> None:
        self._workspace = workspace
        self._check = check
        self._logs = set(workspace.log_names.values())

    def find(self, pattern: str) -> dict[str, Member]:
        """What a name or a glob stands for, with all that is in its folders, and without the logs."""
        found = self._below([], name_parts(pattern), Walk(self._check))
        return {member.name: member for member in found if member.name not in self._logs}

    def with_targets(self, members: dict[str, Member]) -> dict[str, Member]:
        """A link is of no use on another node without what it leads to."""
        found, waiting = dict(members), list(members.values())
        while waiting:
            link = waiting.pop()
            if link.kind == LINK and link.target not in found and not link.target.startswith("/"):
                for name, member in self.find(link.target).items():
                    if found.setdefault(name, member) is member:
                        waiting.append(member)
        return found

    def open(self, name: str) -> IO[bytes]:
        return open(self._workspace.open_left(self._workspace.path(name)), "rb")

    def remove(self, members: dict[str, Member], kept: Container[str]) -> None:
        for name in sorted(members, reverse=True):
            if name not in kept:
                with self._beside(name) as path, contextlib.suppress(FileNotFoundError):
                    if members[name].kind != FOLDER:
                        os.unlink(path)
                    elif not os.listdir(path):
                        os.rmdir(path)

    def put(self, member: Member, content: IO[bytes] | None = None) -> None:
        """In place of whatever has that name."""
        self._check()
        parts = name_parts(member.name)
        for depth in range(1, len(parts) + (member.kind == FOLDER)):
            self._make_folder("/".join(parts[:depth]))
        if member.kind == FOLDER:
            return
        with self._beside(member.name) as path:
            safe_fs.remove_tree(path)
            if content is None:
                here = os.path.dirname(self._workspace.path(member.name))
                is_outside = member.target.startswith("/")
                inside = os.path.relpath(self._workspace.path(member.target), here)
                os.symlink(member.target if is_outside else inside, path)
                return
            with open(path, "xb") as file:
                shutil.copyfileobj(content, file)
                file.flush()
                os.fchmod(file.fileno(), self._mode(member.mode & 0o777 | 0o600))
                os.utime(file.fileno(), ns=(member.time_ns, member.time_ns))

    def _mode(self, mode: int) -> int:
        """Another account takes the files over when it starts, and the folder above keeps all others out."""
        return mode if self._workspace.uid is None else mode | (mode >> 6) * 0o011

    def _make_folder(self, name: str) -> None:
        with self._beside(name) as path:
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISDIR(os.lstat(path).st_mode):
                    return
                os.unlink(path)
            os.mkdir(path)
        with self._pinned(name) as here:
            os.chmod(here, self._mode(stat.S_IMODE(os.stat(here).st_mode)))

    def _pinned(self, name: str) -> contextlib.AbstractContextManager[str]:
        top = self._workspace.own or self._workspace.folder
        return safe_fs.pinned(top, os.path.relpath(self._workspace.path(name), top))

    @contextlib.contextmanager
    def _beside(self, name: str) -> Iterator[str]:
        folder, _, last = name.rpartition("/")
        with self._pinned(folder) as here:
            yield f"{here}/{last}"

    def _below(self, above: list[str], steps: list[str], walk: Walk) -> Iterator[Member]:
        if len(above) >= MAX_DEPTH - 1:
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
        with self._pinned("/".join(above)) as here:
            members = [self._member(here, [*above, name]) for name in self._names(here, above, steps, walk)]
        for member in filter(None, members):
            parts = member.name.split("/")
            is_matched = bool(depths_matched(steps, parts))
            may_lead_on = is_matched or any(
                len(parts) in depths_matched(steps[:count], parts) for count in range(1, len(steps))
            )
            # A link on the way stands for what may lie behind it.
            if is_matched or (may_lead_on and member.kind == LINK and self._leads_to_folder(member)):
                yield member
            if may_lead_on and member.kind == FOLDER:
                yield from self._below(parts, steps, walk)

    def _leads_to_folder(self, link: Member) -> bool:
        return os.path.isdir(self._workspace.path(link.name))

    @staticmethod
    def _names(here: str, above: list[str], steps: list[str], walk: Walk) -> list[str]:
        """A plain step needs no search of the folder."""
        leading = steps[: len(above) + 1]
        if len(leading) > len(above) and not any(map(is_glob, leading)):
            return [leading[-1]]
        return sorted(entry.name for entry in walk.entries(here))

    def _member(self, here: str, parts: list[str]) -> Member | None:
        try:
            status = os.lstat(path := f"{here}/{parts[-1]}")
        except FileNotFoundError:
            return None
        if not (kind := _KINDS.get(stat.S_IFMT(status.st_mode))):
            return None
        name, target, folder = "/".join(parts), "", self._workspace.folder
        if kind == LINK:
            target = os.path.normpath(os.path.join(folder, *parts[:-1], os.readlink(path)))
            target = os.path.relpath(target, folder) if f"{target}/".startswith(f"{folder}/") else target
        size = status.st_size if kind == FILE else 0
        return Member(name, kind, stat.S_IMODE(status.st_mode), size, status.st_mtime_ns, target)


def require_inside(members: dict[str, Member]) -> None:
    for member in members.values():
        if member.target.startswith("/"):
            raise Verdict("failed", f"The checkpoint's link {member.name} leads outside the job's folder")
