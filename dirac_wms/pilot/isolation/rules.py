"""What a sandbox shows, as rules: each real path has a kind, and the deepest rule above a file decides."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterator, Mapping

READ = "read"
WRITE = "write"
COVER = "cover"
# A folder that shows only what has a rule of its own, so that nothing made there later is seen.
LISTED = "listed"
# As READ, and its sockets may be used.
SERVICE = "service"

# The survey turns these into READ: what it needn't look into, what it must show even if it can't finish the
# search, and what it shows unless that is private.
UNSEARCHED = "unsearched"
SOFTWARE = "software"
IF_PUBLIC = "if public"

SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Each sandbox has its own, or under Landlock goes without.
TEMPORARY = {"/tmp": "tmp", "/var/tmp": "var-tmp", "/dev/shm": "shm"}
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def folders_above(path: str) -> Iterator[str]:
    """From the nearest to the root."""
    while path != "/":
        yield (path := path.rpartition("/")[0] or "/")


def kind_at(path: str, rules: Mapping[str, str]) -> str:
    return next((rules[each] for each in (path, *folders_above(path)) if each in rules), COVER)


def changed(marks: Mapping[str, tuple[int, int]]) -> Iterator[str]:
    """The paths that are now less public, of another type, or have another inode. 0 stands for any."""
    for path, (inode, mode) in marks.items():
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            status = os.lstat(path)
            is_closed = mode & ~status.st_mode & (stat.S_IROTH | stat.S_IXOTH)
            if is_closed or stat.S_IFMT(mode ^ status.st_mode) or inode not in (0, status.st_ino):
                yield path


def mount_table(proc: str = "/proc") -> dict[str, tuple[str, list[str]]]:
    """By mount point, the type and the options of the uppermost mount there."""
    with open(f"{proc}/self/mountinfo", "rb") as file:
        rows = [os.fsdecode(line).split(" ") for line in file]
    return {
        re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), row[4]): (
            row[row.index("-") + 1],
            row[5].split(","),
        )
        for row in rows
    }
