"""Which batch jobs won't start by waiting, and for how long they are left in the queue."""

import re

from dirac_wms.agents.batch.base import State, Status

# Time for a person to release the job, or for a cloud to add a node. One that waits its turn has no limit.
STUCK_SECONDS = 1800
# For an adapter that doesn't know its system's words, as `custom` doesn't.
_HELD = re.compile(r"held|(?<!thres)hold|PSUSP", re.IGNORECASE)


def obstacle(status: Status) -> str:
    """Why it doesn't start, with the system's words. Empty for a job that only waits its turn."""
    words = status.reason[:200] or "no reason given"
    if status.state is State.UNKNOWN:
        return f"its state is unknown ({words})"
    if status.state is State.QUEUED and _HELD.search(status.reason):
        return f"it is held ({words})"
    if status.state is State.QUEUED and status.stuck:
        return f"it is blocked ({words})"
    return ""
