"""Reads the limits of the pilot's control groups, and gives a payload its own where the node allows that."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import signal
import time
from collections.abc import Iterator
from functools import cached_property

from dirac_wms.pilot.host import procfs
from dirac_wms.pilot.host.signals import send_signal

# In scratch: where this pilot's groups are, and how their names begin.
_RECORD = "cgroups"
_PREFIX = "dirac-wms-"
# Version 2 lets a group have processes or share out memory, but not both. So the pilot moves down to here.
_LEAF = "dirac-wms.pilots"
_EMPTYING_SECONDS = 5.0


class Cgroup:
    def __init__(self, path: str) -> None:
        self.path = path
        self.entrance = f"{path}/cgroup.procs"
        self._cap_bytes = 0

    def cap(self, limit_bytes: int, is_v2: bool) -> None:
        self._cap_bytes = limit_bytes
        _write(f"{self.path}/{'memory.max' if is_v2 else 'memory.limit_in_bytes'}", limit_bytes)
        # Not every kernel counts swap.
        with contextlib.suppress(OSError):
            name, most = ("memory.swap.max", 0) if is_v2 else ("memory.memsw.limit_in_bytes", limit_bytes)
            _write(f"{self.path}/{name}", most)

    def enrol(self, pids: list[int]) -> None:
        """Those that aren't in it yet. It blocks."""
        inside = set(self.members())
        for pid in pids:
            if pid not in inside:
                with contextlib.suppress(OSError):
                    _write(self.entrance, pid)

    def members(self) -> list[int]:
        return _members(self.path)

    def used_bytes(self) -> int:
        """With files in /dev/shm, but without the file cache, which the kernel can take back."""
        counts = self._counts("memory.stat")
        return sum(counts.get(name, 0) for name in ("total_rss", "total_shmem") if name in counts) or sum(
            counts.get(name, 0) for name in ("anon", "shmem")
        )

    def burst_bytes(self) -> int:
        """The cap, if the kernel has killed a process for reaching it and not for the node's want. Else 0."""
        counts = self._counts("memory.events") or self._counts("memory.oom_control")
        refusals = (_read(f"{self.path}/memory{kind}.max_usage_in_bytes") for kind in ("", ".memsw"))
        reached = counts.get("oom") or any(int(most or 0) >= 0.99 * self._cap_bytes for most in refusals)
        return self._cap_bytes if counts.get("oom_kill") and reached else 0

    def remove(self) -> None:
        """With whatever still runs in it. It blocks."""
        deadline = time.monotonic() + _EMPTYING_SECONDS
        while time.monotonic() < deadline:
            send_signal(self.members(), signal.SIGKILL)
            try:
                os.rmdir(self.path)
            except OSError as error:
                if error.errno == errno.EBUSY:
                    time.sleep(0.02)
                    continue
            return

    def _counts(self, name: str) -> dict[str, int]:
        return {key: int(count) for key, count in map(str.split, _read(f"{self.path}/{name}").splitlines())}


class Cgroups:
    """It looks at the node only when the first group is wanted. `proc` describes this process."""

    def __init__(self, scratch: str, proc: str = "/proc/self") -> None:
        self._scratch = scratch
        self._proc = proc

    def make(self, name: str, cap_bytes: int) -> Cgroup | None:
        """None where it may not."""
        stem, is_v2 = self._place
        if not stem:
            return None
        group = Cgroup(stem + name)
        try:
            os.mkdir(group.path)
            group.cap(cap_bytes, is_v2)
        except OSError:
            group.remove()
            return None
        return group

    @cached_property
    def _place(self) -> tuple[str, bool]:
        with contextlib.suppress(OSError):
            folder, _, is_v2 = _own_group("memory", self._proc)
            if is_v2 and folder and (os.path.basename(folder) == _LEAF or _is_delegated_above(folder)):
                folder = os.path.dirname(folder)
            if folder and os.access(folder, os.W_OK) and (not is_v2 or _share_out_memory(folder)):
                stem = f"{folder}/{_PREFIX}{os.urandom(4).hex()}-"
                with open(f"{self._scratch}/{_RECORD}", "w", encoding="utf-8") as file:
                    file.write(stem)
                return stem, is_v2
        return "", False


def memory_limit_bytes(proc: str = "/proc/self") -> int:
    """The tightest, of this process's group and those above it. 0 if there is none."""
    limits = []
    for folder in _own_and_above("memory", proc):
        limits += [_read(f"{folder}/{name}").strip() for name in ("memory.max", "memory.limit_in_bytes")]
        # In version 1 this covers the groups that a container doesn't show.
        limits += _read(f"{folder}/memory.stat").partition("hierarchical_memory_limit")[2].split()[:1]
    return min((int(limit) for limit in limits if limit.isdigit()), default=0)


def cpu_limit(proc: str = "/proc/self") -> int:
    """Likewise, in cores, rounded up."""
    limits = []
    for folder in _own_and_above("cpu", proc):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = " ".join(_read(f"{folder}/{name}") for name in names).split()
        if len(words) == 2 and words[0].isdigit():
            limits.append(math.ceil(int(words[0]) / int(words[1])))
    return min(limits, default=0)


def _own_and_above(controller: str, proc: str) -> Iterator[str]:
    folder, top, _ = _own_group(controller, proc)
    while folder:
        yield folder
        folder = os.path.dirname(folder) if folder != top else ""


def _own_group(controller: str, proc: str) -> tuple[str, str, bool]:
    """Its folder in the hierarchy with that controller, the mount point, and whether that is version 2."""
    rows = [line.split(":", 2) for line in _read(f"{proc}/cgroup").splitlines()]
    paths = {each: path for _, controllers, path in rows for each in controllers.split(",")}
    is_v2 = controller not in paths
    path = paths.get("" if is_v2 else controller, "")
    for line in _read(f"{proc}/mountinfo").splitlines():
        words = line.split()
        root, place, kind = words[3].rstrip("/"), words[4], words[words.index("-") + 1]
        fits = kind == "cgroup2" if is_v2 else kind == "cgroup" and controller in words[-1].split(",")
        if fits and path and f"{path}/".startswith(f"{root}/") and ".." not in path.split("/"):
            return place + path[len(root) :].rstrip("/"), place, is_v2
    return "", "", False


def _is_delegated_above(folder: str) -> bool:
    """From 24.12, HTCondor runs a job in a scope of root's, and gives it the slice that holds that."""
    parent, own = os.path.split(folder)
    if os.stat(folder).st_uid == os.geteuid() or os.stat(parent).st_uid != os.geteuid():
        return False
    groups = {entry.name for entry in os.scandir(parent) if entry.is_dir()}
    # Payloads must not leave a limit behind, nor enter a group that is other jobs' too.
    keeps_limit = _read(f"{folder}/memory.max").strip() in ("", "max", _read(f"{parent}/memory.max").strip())
    return keeps_limit and all(name in (own, _LEAF) or name.startswith(_PREFIX) for name in groups)


def sweep(scratch: str) -> None:
    """Removes the groups of the pilot that had this folder."""
    folder, stem = os.path.split(_read(f"{scratch}/{_RECORD}"))
    with contextlib.suppress(OSError):
        for name in os.listdir(folder) if stem.startswith(_PREFIX) else ():
            if name.startswith(stem):
                Cgroup(f"{folder}/{name}").remove()


def _share_out_memory(folder: str) -> bool:
    if "memory" in _read(f"{folder}/cgroup.subtree_control").split():
        return True
    if folder.endswith((".service", ".scope")) and "user.delegate" not in os.listxattr(folder):
        # A user's unit is writable even so, but systemd couldn't restart it after this.
        return False
    family = set(procfs.with_descendants([os.getpid()]))
    process = procfs.status(os.getpid())
    while process and (process := procfs.status(process.parent)):
        family.add(process.pid)
    # A group that holds strangers was not meant for the pilot to arrange.
    if "memory" not in _read(f"{folder}/cgroup.controllers").split() or not family >= set(_members(folder)):
        return False
    os.makedirs(f"{folder}/{_LEAF}", exist_ok=True)
    Cgroup(f"{folder}/{_LEAF}").enrol(_members(folder))
    _write(f"{folder}/cgroup.subtree_control", "+memory")
    return True


def _members(folder: str) -> list[int]:
    # A process in another PID namespace is listed as 0, which to `kill` means our own group.
    return list(filter(None, map(int, _read(f"{folder}/cgroup.procs").split())))


def _read(path: str) -> str:
    return os.fsdecode(procfs.read(path))


def _write(path: str, value: object) -> None:
    with open(path, "ab", buffering=0) as file:
        file.write(f"{value}\n".encode())
