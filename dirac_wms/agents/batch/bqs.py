"""BQS, once CC-IN2P3's batch system, as a profile of the `custom` adapter.

No manual is to be had, so this rests on what two old adapters did, and has never met a real BQS.
"""

import msgspec

from dirac_wms.agents.batch import custom
from dirac_wms.agents.settings import CeSettings

_LIST = ["qjob", "-a", "-nh", "-wide"]
_PROFILE = {
    "submit": ["qsub", "-C", "#BQS"],
    "prefix": "#BQS",
    "templates": ["-N {name}", "-o {log}", "-e {log}", "-q {queue}", "-l M={memory_mb}MB"],
    "status": _LIST,
    # The columns aren't known, so a job is alive while its name is any word of the listing.
    "status_pattern": r"(?<!\S)(?P<name>[A-Za-z]\w*)(?!\S)(?=(?:.*\b(?P<state>QUEUED|RUNNING)\b)?)",
    "queued_states": ["QUEUED"],
    "running_states": ["RUNNING"],
    "cancel": ["qdel", "{ids}"],
    "queued": _LIST,
    "queued_pattern": r"\bQUEUED\b",
}


class System(custom.System):
    """The CE's own `options` replace the profile's, one by one."""

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(msgspec.structs.replace(settings, options={**_PROFILE, **settings.options}))
