"""The part of `sync` that lets users see into and steer running jobs."""

from typing import TypedDict


class LiveRequest(TypedDict, total=False):
    pass


class LiveReply(TypedDict, total=False):
    pass
