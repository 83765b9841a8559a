"""What this machine has, and how much of that a pilot offers."""

from __future__ import annotations

import os
import re

from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.pilot.host import gpus as devices
from dirac_wms.pilot.host import grant
from dirac_wms.pilot.host.batch_facts import text_of
from dirac_wms.pilot.host.grant import MB as MB
from dirac_wms.wire.messages import LEVEL, Attribute, Node, Resources

# Where the host's name isn't the node's, as in a Pod.
_NODE_VARIABLE = "DIRAC_WMS_NODE"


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
        "host": name(),
        "total": _offer(config, scratch),
        "attributes": attributes,
        "level": LEVEL,
    }


def name() -> str:
    return os.environ.get(_NODE_VARIABLE) or os.uname().nodename


def resources(
    cores: int | None, memory_mb: int | None, disk_mb: int | None, gpus: int | None, scratch: str
) -> Resources:
    """The given amounts, and in place of each None, all that this process may use."""
    return {
        "cores": grant.cores(os.environ) if cores is None else cores,
        "memory_mb": grant.memory_mb(os.environ) if memory_mb is None else memory_mb,
        "disk_mb": free_disk_mb(scratch) if disk_mb is None else disk_mb,
        "gpus": len(devices.Gpus(os.environ).names(gpus)),
    }


def _offer(config: PilotConfig, scratch: str) -> Resources:
    total = resources(config.cores, config.memory_mb, config.disk_mb, config.gpus, scratch)
    if config.in_batch:
        total["cores"] = cores = grant.cores(os.environ, config.cores)
        total["memory_mb"] = grant.memory_mb(os.environ, config.memory_mb, share_for_cores=cores)
        total["disk_mb"] = grant.disk_mb(os.environ, total["disk_mb"])
        total["gpus"] = len(devices.own().names(config.gpus, in_batch=True))
    return total


def shortfall(config: PilotConfig, total: Resources) -> str:
    """What it was granted less of than it asked for, or nothing."""
    amounts = (
        (total["cores"], config.cores, "cores"),
        (total["memory_mb"], config.memory_mb, "MB of memory"),
        (total["disk_mb"], config.disk_mb, "MB of disk"),
        (total["gpus"], config.gpus, "GPUs"),
    )
    short = [f"{got} of the {asked} {unit}" for got, asked, unit in amounts if asked and got < asked]
    return f"the worker has only {' and '.join(short)} that were asked for" if short else ""


def platform() -> str:
    system = os.uname()
    return f"{system.sysname}_{system.machine}"


def _c_library() -> str:
    """Such as glibc-2.17."""
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "other").replace(" ", "-")
    except (OSError, ValueError):
        return "other"


def free_disk_mb(folder: str) -> int:
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize // MB


def _cpu_facts() -> dict[str, str]:
    first = text_of("/proc/cpuinfo").partition("\n\n")[0]
    return {key.strip(): value.strip() for key, _, value in (row.partition(":") for row in first.split("\n"))}
