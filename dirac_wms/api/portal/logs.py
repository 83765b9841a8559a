"""The end of a job's log, as a page shows it."""

import re
from typing import NamedTuple

from dirac_wms.api.portal.request import Visit

STREAMS = ("stdout", "stderr")
_TAIL_BYTES = 64 * 1024
# A terminal's colours and cursor moves. jobs.js removes the same.
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Tail(NamedTuple):
    text: str
    is_cut: bool


async def log_tail(visit: Visit, job_id: int, stream: str) -> Tail:
    log = await visit.call("getJobLog", id=job_id, stream=stream)
    text = _ESCAPES.sub("", log["data"][-_TAIL_BYTES:].decode(errors="replace"))
    return Tail(text, not log["complete"] or len(log["data"]) > _TAIL_BYTES)
