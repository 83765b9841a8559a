"""The moment after which a submission's jobs start only if their owner reschedules them."""

import math
from typing import NamedTuple

from dirac_wms import jdl


class LastStart(NamedTuple):
    time: float
    attribute: str


NO_LIMIT = LastStart(math.inf, "")


def last_start(description: jdl.Description, submitted_at: float) -> LastStart:
    """A limit that had passed at submission, as for the copy of an archived job, doesn't count."""
    limits = (
        LastStart(description.deadline, "Deadline"),
        LastStart(description.expiry_time, "ExpiryTime"),
        LastStart(submitted_at + description.max_wait_seconds, "MaxWaitTime"),
    )
    return min((limit for limit in limits if limit.time > submitted_at), default=NO_LIMIT)
