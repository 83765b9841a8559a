"""Which batch jobs won't start by waiting or may not, and for how long they are left in the queue."""

import math
import re
from collections.abc import Sequence

from dirac_wms.agents.batch.base import State, Status
from dirac_wms.agents.state import Record
from dirac_wms.core.pilot_sizes import Size

# Time for a person to release the job, or for a cloud to add a node. One that waits its turn has no limit.
STUCK_SECONDS = 1800
# Many systems don't tell a job that will never start from one that waits its turn. After this it is doubted.
OVERDUE_SECONDS = 4 * 3600
# Pilots that are sent together reach the queue in any order.
_LATER_SECONDS = 60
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


def overdue_at(record: Record) -> float:
    """From when a pilot that is still queued is in doubt, whatever the system says of it."""
    overtaken_at = record.overtaken_at or math.inf
    return min((record.queued_at or math.inf) + OVERDUE_SECONDS, overtaken_at + STUCK_SECONDS)


def note_overtaking(record: Record, any_size: float, its_size: float, now: float) -> bool:
    """Takes when the newest pilots that have started were submitted. Says whether that was news."""
    before = record.overtaken_at, record.outrun_at
    # An agent that died during the submission left no time.
    record.queued_at = record.queued_at or now
    if any_size >= record.queued_at + _LATER_SECONDS:
        record.overtaken_at = record.overtaken_at or now
    if its_size >= overdue_at(record):
        record.outrun_at = record.outrun_at or now
    return before != (record.overtaken_at, record.outrun_at)


def has_no_turn(record: Record, now: float) -> bool:
    """A fresh pilot like it has gone through the whole queue, so its place there is worth nothing."""
    return bool(record.outrun_at) and now >= record.outrun_at + STUCK_SECONDS


def spares_for(overdue: Sequence[Record], now: float) -> int:
    """How many pilots may wait beside these: one, and another each time that the longest wait doubles."""
    longest = now - min(each.queued_at for each in overdue)
    return min(len(overdue), max(1, int(longest // OVERDUE_SECONDS).bit_length()))


def delay(record: Record, size: Size, words: str, now: float) -> str:
    """What is known of an overdue pilot. Its age is coarse, since each change is sent to the server."""
    hours = int((now - record.queued_at) // 3600)
    age = ("over half an hour", "over an hour", f"{hours} hours")[min(hours, 2)]
    age = f"{hours // 24} days" if hours >= 48 else age
    overtaken = ", while later ones have started" if record.overtaken_at else ""
    return f"a pilot of {size} has been queued for {age}{overtaken} ({words or 'no reason given'})"
