"""A site's directive for time, cores, memory or GPUs replaces the agent's, so it is all that a job gets."""

import copy
import re

from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput

# As `memory_mb`: no amount is asked for, and a pilot offers what it finds that it has.
NO_REQUEST = 0


def bounded(
    settings: CeSettings,
    *,
    seconds: int = 0,
    cores: int = 0,
    memory_mb: int | None = None,
    gpus: int | None = None,
) -> CeSettings:
    """Each amount that is given fills its setting, or lowers it, so that it doesn't follow the jobs."""
    changed = copy.copy(settings)
    changed.lifetime_seconds = min(filter(None, (settings.lifetime_seconds, seconds)), default=0)
    changed.slots = min(filter(None, (settings.slots, cores)), default=None)
    if memory_mb is not None:
        changed.memory_mb = min(filter(None, (settings.memory_mb, memory_mb)), default=NO_REQUEST)
    if gpus is not None:
        changed.gpus = gpus if settings.gpus is None else min(settings.gpus, gpus)
    try:
        changed.__post_init__()
    except ValueError as error:
        raise BadInput(f"CE {settings.name}: its directives ask for {seconds} s, and {error}") from None
    return changed


def last(pattern: str, text: str) -> str:
    """The pattern's one group where it last matches, or nothing."""
    return str(next(reversed(re.findall(pattern, text)), ""))


def clock_seconds(text: str) -> int:
    """From `[[[D:]H:]M:]S`, where a part may be empty."""
    parts = zip(reversed(text.split(":")), (1, 60, 3600, 86400), strict=False)
    return sum(int(part) * unit for part, unit in parts if part.isdecimal())
