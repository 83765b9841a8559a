"""What this machine has."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator

from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.wire.messages import LEVEL, Attribute, Node, Resources

MB = 1024 * 1024


def describe(config: PilotConfig, scratch: str) -> Node:
    cpu = _cpu_facts()
    attributes: dict[str, Attribute] = {
        "Model": cpu.get("model name", os.uname().machine),
        "Platform": config.platform or platform(),
        "System": f"{platform()}_{_c_library()}",
    }
    if re.fullmatch(r"\d+(\.\d*)?", cpu.get("cpu MHz", "")):
        attributes["CPU"] = round(float(cpu["cpu MHz"]))
    return {
        "host": os.uname().nodename,
        "total": resources(config.cores, config.memory_mb, config.disk_mb, config.gpus, scratch),
        "attributes": attributes,
        "level": LEVEL,
    }


def resources(
    cores: int | None, memory_mb: int | None, disk_mb: int | None, gpus: int | None, scratch: str
) -> Resources:
    """The given amounts, and in place of each None, all that this process may use."""
    return {
        "cores": available_cores() if cores is None else cores,
        "memory_mb": _available_memory_mb() if memory_mb is None else memory_mb,
        "disk_mb": free_disk_mb(scratch) if disk_mb is None else disk_mb,
        "gpus": len(_visible_gpus()) if gpus is None else gpus,
    }


def platform() -> str:
    system = os.uname()
    return f"{system.sysname}_{system.machine}"


def _c_library() -> str:
    """Such as glibc-2.17."""
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "other").replace(" ", "-")
    except (OSError, ValueError):
        return "other"


def available_cores() -> int:
    quotas = (math.ceil(int(quota) / int(period)) for quota, period in _cgroup_limits("cpu.max"))
    return min([len(os.sched_getaffinity(0)), *quotas])


def free_disk_mb(folder: str) -> int:
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize // MB


def gpu_names(count: int) -> list[str]:
    """That many values for CUDA_VISIBLE_DEVICES, starting with the devices that this process was given."""
    visible = _visible_gpus()
    return (visible + [str(n) for n in range(count + len(visible)) if str(n) not in visible])[:count]


def _visible_gpus() -> list[str]:
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    if given is not None:
        # Slurm and CUDA have these two ways to say "none".
        return [name for name in given.replace(",", " ").split() if name not in ("NoDevFiles", "-1")]
    devices = [name for name in os.listdir("/dev") if re.fullmatch(r"nvidia\d+", name)]
    return [str(n) for n in range(len(devices))]


def _available_memory_mb() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for (limit,) in _cgroup_limits("memory.max"))]) // MB


def _cgroup_limits(name: str) -> Iterator[list[str]]:
    """The words of that file, in this process's control group and those above it, where a limit is set."""
    for line in text_of("/proc/self/cgroup").splitlines():
        if line.startswith("0::"):
            parts = line[3:].rstrip("/").split("/")
            for depth in range(1, len(parts) + 1):
                words = text_of(f"/sys/fs/cgroup{'/'.join(parts[:depth])}/{name}").split()
                if words and words[0].isdigit():
                    yield words


def _cpu_facts() -> dict[str, str]:
    first = text_of("/proc/cpuinfo").partition("\n\n")[0]
    return {
        name.strip(): value.strip() for name, _, value in (row.partition(":") for row in first.split("\n"))
    }


def text_of(path: str) -> str:
    """Empty if it can't be read."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read(64 * 1024)
    except OSError:
        return ""
