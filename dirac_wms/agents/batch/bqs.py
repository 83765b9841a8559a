"""BQS, once CC-IN2P3's batch system, as a profile of the `custom` adapter.

No manual is to be had, so this rests on old adapters and users' scripts, and has never met a real BQS.
"""

import msgspec

from dirac_wms.agents.batch import custom
from dirac_wms.agents.settings import CeSettings

_PROFILE = {
    "submit": ["qsub", "-C", "#BQS"],
    "prefix": "#BQS",
    "templates": [
        *("-N {name}", "-o {log}", "-e {log}", "-q {queue}", "-l M={memory_mb}MB", "-l T={cpu_units}"),
        # Several cores make a parallel job, for which the site's directives give a `ptype`.
        "-l proc={parallel_cores},machine={nodes}",
    ],
    # BQS limits only CPU time, in a unit of the site's own. One adapter reckoned with this many a second.
    "units_per_second": 35,
    "status": ["qjob", "-a", "-nh", "-wide"],
    # The columns aren't known, so a job is alive while its name is any word of the listing.
    "status_pattern": r"(?<!\S)(?P<name>[A-Za-z]\w*)(?!\S)(?=(?:.*\b(?P<state>QUEUED|RUNNING)\b)?)",
    "queued_states": ["QUEUED"],
    "running_states": ["RUNNING"],
    "cancel": ["qdel", "{ids}"],
    "queued_pattern": r"\bQUEUED\b",
}


class System(custom.System):
    """The CE's own `options` replace the profile's, one by one."""

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(msgspec.structs.replace(settings, options={**_PROFILE, **settings.options}))
