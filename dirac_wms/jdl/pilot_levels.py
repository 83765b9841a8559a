"""Which attributes an older pilot would ignore or get wrong. `wire.messages` numbers the levels."""

import re
from collections.abc import Sequence

from dirac_wms.core.spec import JOB_INFO, STEPS
from dirac_wms.jdl.placeholders import Slot, Template

# Any value of these needs level 1.
LEVEL_1 = ("SharedFileSystem", "ElapsedTimeLimit", "ElapsedTimeWarning")
# Some values of these need level 2. InputSandbox does only if it is to be unpacked.
LEVEL_2 = (*STEPS, "InputDataList", "Executable", "Arguments", "OutputSandbox", "InputSandbox")
_MAY_BE_TAR = re.compile(r"(?:\.tar(?:\.\w{1,4})?|\.t[gbx]z2?|\*)\Z", re.IGNORECASE)
# Well below what Linux takes as one argument, which is how such a pilot gives a line to the shell.
_LONG_LINE_CHARACTERS = 32_000


def needs_level_2(name: str, templates: Sequence[Template]) -> bool:
    """For one of LEVEL_2. It holds for all the subjobs alike, so that they can share a grid queue."""
    parts = [part for template in templates for part in template]
    if name == "Executable":
        return any(isinstance(part, str) and "$" in part for part in parts)
    if name == "Arguments":
        return (
            sum(len(part) if isinstance(part, str) else part.longest for part in parts)
            > _LONG_LINE_CHARACTERS
        )
    if name == "OutputSandbox":
        return (JOB_INFO,) in templates
    if name == "InputSandbox":
        return any(isinstance(end, Slot) or _MAY_BE_TAR.search(end) for *_, end in filter(None, templates))
    return bool(parts)
