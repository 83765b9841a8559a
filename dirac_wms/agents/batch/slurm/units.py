"""Slurm's ways of writing times, sizes and lists of resources."""

import math
import re

_MEGABYTES = {"K": 1 / 1024, "": 1, "M": 1, "G": 1024, "T": 1024**2, "P": 1024**3}


def seconds(text: str) -> int | None:
    """From M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. No limit is 0, and anything else is None."""
    if text.lower() in ("infinite", "unlimited", "-1"):
        return 0
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text, re.ASCII)):
        return None
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def megabytes(text: str) -> int | None:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([KMGTP]?)B?", text.upper(), re.ASCII)
    return math.floor(float(found[1]) * _MEGABYTES[found[2]]) if found else None


def tres(text: str) -> dict[str, int]:
    """From a list such as `cpu=4,mem=8G,gres/gpu=1`, with memory in MB."""
    found = {}
    for name, amount in re.findall(r"([^,=]+)=([^,]+)", text):
        # A count of 2048 is written 2K, while a size with no letter is in megabytes.
        is_scaled_count = name != "mem" and amount[-1].isalpha()
        if is_scaled_count and (number := re.fullmatch(r"([\d.]+)([KMGTP])", amount)):
            found[name] = int(float(number[1]) * _MEGABYTES[number[2]] * 1024**2)
        elif (size := megabytes(amount)) is not None:
            found[name] = size
    return found
