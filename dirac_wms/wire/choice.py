"""Chooses which of several equal servers to call. All connections in a process share what they find out."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from dirac_wms.wire.endpoint import Endpoint

# Long enough for a restart. Connections that were moved away come back when they next choose.
_SHUNNED_SECONDS = 60.0
_TRUSTED_SECONDS = 30.0

# By URL, when it last answered or failed. Threads share them through single reads and writes.
_answered_at: dict[str, float] = {}
_failed_at: dict[str, float] = {}


def in_order(servers: Sequence[Endpoint]) -> list[Endpoint]:
    """At random, so that callers spread out. Those that failed lately come last, by the time of that."""
    if len(servers) == 1:
        return list(servers)
    long_ago = time.monotonic() - _SHUNNED_SECONDS

    def rank(server: Endpoint) -> tuple[float, bytes]:
        return max(_failed_at.get(server.url, long_ago), long_ago), os.urandom(4)

    return sorted(servers, key=rank)


def answered(server: Endpoint) -> None:
    _answered_at[server.url] = time.monotonic()
    _failed_at.pop(server.url, None)


def failed(server: Endpoint) -> None:
    _failed_at[server.url] = time.monotonic()
    _answered_at.pop(server.url, None)


def has_answered_lately(server: Endpoint) -> bool:
    return time.monotonic() < _answered_at.get(server.url, float("-inf")) + _TRUSTED_SECONDS
