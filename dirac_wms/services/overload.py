"""The server's `overload` setting. docs/overload.md explains each."""

from typing import Annotated

import msgspec

_Threads = Annotated[int, msgspec.Meta(ge=1, le=1024)]
_Count = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
_Seconds = Annotated[float, msgspec.Meta(ge=0.1, le=24 * 3600)]


class Limits(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    user_threads: _Threads = 16
    pilot_threads: _Threads = 16
    storage_threads: _Threads = 64
    token_threads: _Threads = 2
    user_queue: _Count = 4000
    pilot_queue: _Count = 40_000
    connections: Annotated[int, msgspec.Meta(ge=16, le=10**9)] = 200_000
    body_mb: _Count = 256
    user_rate: Annotated[float, msgspec.Meta(ge=0.001, le=10**9)] = 5000
    user_burst: _Count = 20_000
    header_seconds: _Seconds = 30
    idle_seconds: _Seconds = 120
    stall_seconds: _Seconds = 120
    slowest_bytes_per_second: _Count = 500
