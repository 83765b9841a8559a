"""What a site's own options for `qsub` ask for, which outranks the agent's."""

import re

from dirac_wms.agents.batch.fixed_requests import bounded, clock_seconds, last
from dirac_wms.agents.settings import CeSettings

_SOFT = re.compile(r"(?<!\S)-soft\s.*?(?=\s-hard\s|$)")


def within_directives(
    settings: CeSettings, memory: str = "h_vmem", gpu: str = "gpu", memory_per_slot: bool = True
) -> CeSettings:
    """`memory` and `gpu` name the resources."""
    words = _SOFT.sub("", " ".join(settings.directives))
    lists = re.findall(r"(?<!\S)-l\s+(\S+)", re.sub("[\"']", "", words))
    asked = dict(item.partition("=")[::2] for each in lists for item in each.split(","))
    times = (clock_seconds(asked.get(name, "")) for name in ("h_rt", "s_rt"))
    # Of a range such as `4-8` or `-8`, only the least is certain.
    slots = last(r"(?<!\S)-pe\s+\S+\s+(\d+|-)", words)
    cores, memory_mb = int(slots.replace("-", "1") or 0), _megabytes(asked.get(memory, ""))
    if memory_mb and memory_per_slot:
        memory_mb *= (cores := cores or settings.slots or 1)
    # It may count for each slot, so the site's own figure stands.
    gpus = int(float(asked[gpu])) if settings.gpus is None and _is_number(asked.get(gpu, "")) else None
    seconds = min(filter(None, times), default=0)
    return bounded(settings, seconds=seconds, cores=cores, memory_mb=memory_mb or None, gpus=gpus)


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"\d*\.?\d+", text, re.ASCII))


def _megabytes(text: str) -> int:
    """A small letter is a power of 1000, and a capital one of 1024."""
    unit = text[-1:] if text[-1:].upper() in tuple("KMGT") else ""
    if not _is_number(number := text.removesuffix(unit)):
        return 0
    scale: int = (1024 if unit.isupper() else 1000) ** " KMGT".index(unit.upper() or " ")
    return int(float(number) * scale) >> 20
