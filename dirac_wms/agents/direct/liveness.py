"""What a listing and a heartbeat say of a batch job that has left no last report."""

from dirac_wms.agents.batch.base import State, Status
from dirac_wms.agents.direct.attempts import Entry
from dirac_wms.agents.direct.folder import Tampered
from dirac_wms.pilot.common import spool

_BEAT_BYTES = 64
# Several heartbeats, and the minute for which NFS may hide one.
_SILENCE_SECONDS = 120.0


def is_beating(entry: Entry, now: float) -> bool:
    """Judged by change, since the worker's clock may be wrong."""
    try:
        beat = entry.folder.read(spool.BEAT, _BEAT_BYTES)
    except Tampered:
        return False
    except OSError:
        return True  # the file server may come back
    if beat and beat != entry.beat:
        entry.beat, entry.beat_at = beat, now
    return bool(beat) and now < entry.beat_at + _SILENCE_SECONDS


def epitaph(status: Status) -> str:
    if status.state is State.MISSING:
        return "The batch job vanished with no report"
    code = "" if status.exit_code is None else f", exit code {status.exit_code}"
    return f"The batch job ended with no report ({status.reason[:100] or 'no reason given'}{code})"
