"""Holds calls open until jobs have ended."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from dirac_wms.client.records import Progress
from dirac_wms.client.session import Session
from dirac_wms.core.errors import TimedOut

# How much longer than it was asked to hold a call the server may stay silent.
_SLACK_SECONDS = 10.0
_LONGEST_HOLD_SECONDS = 60.0


def deadline_after(seconds: float | None) -> float:
    return time.monotonic() + (math.inf if seconds is None else seconds)


def watch(
    session: Session, selection: Mapping[str, object], timeout_seconds: float | None
) -> Iterator[Progress]:
    deadline = deadline_after(timeout_seconds)
    # The first call isn't held, so that there are counts to show and an outage is known to be one.
    hold_seconds, refresh_seconds, last_counts = 0.0, session.listener.refresh_seconds, None

    def ask() -> Any:
        seconds = max(0.0, min(hold_seconds, deadline - time.monotonic()))
        params = {**selection, "timeoutSeconds": seconds, "progressSeconds": refresh_seconds}
        return session.connection.call("waitJobs", params, seconds + _SLACK_SECONDS)

    while True:
        progress = session.repeat(ask, deadline)
        session.listener.counted(progress)
        yield progress
        if progress["final"]:
            return
        if time.monotonic() >= deadline:
            counts = ", ".join(f"{count} {state}" for state, count in progress["counts"].items())
            raise TimedOut(f"timed out after {timeout_seconds:g} seconds, with {counts or 'no subjob yet'}")
        longer = min(2 * hold_seconds, _LONGEST_HOLD_SECONDS) if progress["counts"] == last_counts else 0
        hold_seconds, last_counts = max(longer, refresh_seconds), progress["counts"]
