"""An attempt's folder in the spool, as both the agent and the batch job know it.

The agent writes the folder itself, and the batch job writes only OUT in it. Neither holds a token or a key
of ours.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import IO, Any, TypedDict

from dirac_wms.wire.live import Orders
from dirac_wms.wire.messages import Assignment
from dirac_wms.wire.staging import Place

# From the agent.
ORDER = "order.json"
ZIPAPP = "pilot.pyz"
SANDBOX = "sandbox.{}"  # by hash
PAGE = "page.{}.json"  # an InputPage, by its `after`
INPUT = "input.{}"
STOP = "stop"
PEEK = "peek"  # new content is a new request
WISHES = "wishes.json"  # the latest

OUT = "out"
# From the batch job, in OUT.
CLAIM = "claim"
BEAT = "beat"  # new content shows that the pilot lives; it is removed after the last report
REPORT = "report.json"  # the latest, which implies the earlier ones
LOG = "log.json"
WORD = "word.json"  # the pilot's latest live status, a `wire.live.Word`
USAGE = "usage.json"  # likewise, while it is wished for
UPLOAD = "upload.{}"  # by kind
DATA = "data.{}"  # by its place in the last report's `stored`


class Order(TypedDict):
    config: dict[str, Any]  # a PilotConfig
    job: Assignment
    max_sandbox_bytes: int


class Wishes(TypedDict, total=False):
    """What the server wants of a job that runs. Its orders may hold the owner's delegated credential."""

    orders: Orders
    usage: bool


def place(name: str) -> Place:
    return {"element": "the spool", "way": "server", "address": name}


@contextlib.contextmanager
def publishing(path: str) -> Iterator[IO[bytes]]:
    """The file appears whole or not at all. The other side's account can read it; its folder is private."""
    part = f"{path}.{os.urandom(6).hex()}.part"
    try:
        with open(part, "xb") as file:
            os.fchmod(file.fileno(), 0o644)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.rename(part, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(part)


def publish(path: str, data: bytes) -> None:
    with publishing(path) as file:
        file.write(data)
