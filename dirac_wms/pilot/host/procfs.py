"""Reads Linux's /proc. A process may end at any moment, and then reads as empty."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

# In every payload's environment, with its attempt's folder: it gives away a process that has detached.
MARKER = "DIRAC_WMS_FOLDER"

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Some kernels are built without these lists. Then finding a child takes a scan of every process.
_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")


class Status(NamedTuple):
    pid: int
    alive: bool
    stopped: bool
    parent: int
    group: int
    session: int
    cpu_seconds: float  # with the children that it has waited for
    resident_bytes: int
    faults: int


def status(pid: int) -> Status | None:
    fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if len(fields) < 22:
        return None
    return Status(
        pid,
        # A process whose first thread has ended shows as a zombie while its other threads run.
        alive=fields[0] not in b"ZX" or int(fields[17]) > 1,
        stopped=fields[0] in b"Tt",
        parent=int(fields[1]),
        group=int(fields[2]),
        session=int(fields[3]),
        cpu_seconds=sum(map(int, fields[11:15])) / _TICKS_PER_SECOND,
        resident_bytes=int(fields[21]) * PAGE_BYTES,
        faults=int(fields[7]) + int(fields[9]),
    )


def all_processes() -> list[Status]:
    return list(filter(None, (status(int(name)) for name in os.listdir("/proc") if name.isdigit())))


def own_children() -> list[int]:
    """Those that this process's first thread started, and the orphans that it adopted."""
    pid = os.getpid()
    if _LISTS_CHILDREN:
        return list(map(int, read(f"/proc/{pid}/task/{pid}/children").split()))
    return [process.pid for process in all_processes() if process.parent == pid]


def with_descendants(roots: Iterable[int]) -> list[int]:
    """Parents come before their children."""
    children_of = _listed_children if _LISTS_CHILDREN else _scanned_children()
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for pid in found:
        children = [child for child in children_of(pid) if child not in seen]
        seen.update(children)
        found.extend(children)
    return found


def proportional_bytes(process: Status) -> int:
    """Its memory, with each shared page divided among the processes that share it."""
    text = read(f"/proc/{process.pid}/smaps_rollup") or read(f"/proc/{process.pid}/smaps")
    if not text:
        # Either it hides its map, or it has ended since `process` was read and holds nothing.
        now = status(process.pid)
        return now.resident_bytes if now else 0
    return 1024 * sum(int(line.split()[1]) for line in text.splitlines() if line.startswith(b"Pss:"))


def account(pid: int) -> int | None:
    """Its real user id."""
    words = read(f"/proc/{pid}/status").partition(b"\nUid:")[2].split(None, 1)
    return int(words[0]) if words else None


def arguments(pid: int) -> list[str]:
    return os.fsdecode(read(f"/proc/{pid}/cmdline")).split("\0")[:-1]


def marked_folder(pid: int) -> str:
    """The attempt's folder that was in its environment when it started, or an empty string."""
    _, _, rest = (b"\0" + read(f"/proc/{pid}/environ")).partition(f"\0{MARKER}=".encode())
    return os.fsdecode(rest.partition(b"\0")[0])


def open_path(pid: int, link: str) -> str:
    """Where `cwd` or `fd/N` leads, or an empty string."""
    try:
        return os.readlink(f"/proc/{pid}/{link}")
    except OSError:
        return ""


def entries(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder)]
    except OSError:
        return []


def descriptors(pid: int) -> Iterator[tuple[str, str, bool]]:
    """Each one's link, where that leads, and whether it is for writing."""
    for link in entries(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            yield link, os.readlink(link), bool(os.lstat(link).st_mode & stat.S_IWUSR)


def kind_of(link: str) -> int:
    try:
        return stat.S_IFMT(os.stat(link).st_mode)
    except OSError:
        return 0


def _listed_children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return _scanned_children()(pid) if _is_hidden(pid) else []
    return [int(child) for thread in threads for child in read(f"/proc/{pid}/task/{thread}/children").split()]


def _is_hidden(pid: int) -> bool:
    """Mounted with `hidepid`, /proc leaves out a launcher, which can't be traced, but not its children."""
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _scanned_children() -> Callable[[int], list[int]]:
    table: dict[int, list[int]] = {}
    for process in all_processes():
        table.setdefault(process.parent, []).append(process.pid)
    return lambda pid: table.get(pid, [])


def read(path: str) -> bytes:
    # Without a file object, this takes half the system calls.
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(descriptor, 65536), b""))
        finally:
            os.close(descriptor)
    except OSError:
        return b""
