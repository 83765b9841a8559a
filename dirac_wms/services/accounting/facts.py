"""The one definition of every figure, as a query that reads the Job DB and the Provenance DB alike."""

from typing import Any

import sqlalchemy as sa

from dirac_wms.core.limits import NAME_CHARACTERS
from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.tables import attempts, history, jobs, pilots, results
from dirac_wms.db.types import REAL
from dirac_wms.services.accounting.periods import Period
from dirac_wms.services.matching.resources import PilotState

LABELS = ("owner", "owner_group", "site", "job_type", "parent_id", "outcome", "cause")
# These are spread evenly from `began` to `ended`. `measured` is the part of `core` whose CPU time is known,
# and `busy` the part that was spent on pilots.
SPREAD = ("cpu_seconds", "core_seconds", "measured_seconds", "wasted_seconds", "busy_seconds")
# These count at `ended`, and so does the peak.
COUNTED = ("wait_seconds", "jobs", "attempts", "starts", "failures", "losses", "running")
PEAK = "memory_mb"
FIGURES = (*SPREAD, *COUNTED, PEAK)

_FAILURES = (Outcome.FAILED, Outcome.OUTGROWN)
_LOSSES = (
    Outcome.LOST,
    Outcome.ABANDONED,
    Outcome.EVICTED,
    Outcome.UNFIT,
    Outcome.REFUSED,
    Outcome.UNAVAILABLE,
)


def _if(condition: sa.ColumnElement[bool], value: Any = 1, otherwise: Any = 0) -> sa.ColumnElement[Any]:
    return sa.case((condition, value), else_=otherwise)


def _larger(one: Any, other: Any) -> sa.ColumnElement[Any]:
    return _if(one > other, one, other)


def attempt_facts(now: float, which: sa.ColumnElement[bool]) -> sa.Subquery:
    """A row for each such attempt. One that is open is taken to end now, but isn't counted as ended.

    Those that were booked before their job came back from the archive are left out.
    MySQL may work out every row before it applies an outer condition, so `which` must do the narrowing.
    """
    closed = attempts.c.closed_at.is_not(None)
    ended = sa.func.coalesce(attempts.c.closed_at, now)
    measured = results.c.exit_code.is_not(None) | (results.c.wall_seconds > 0)
    heard = sa.func.coalesce(attempts.c.started_at, ended)
    # The server may hear of a start late, as it does of a short job's or after an outage.
    earlier = _larger(ended - results.c.wall_seconds, attempts.c.matched_at)
    began = _if(measured & (earlier < heard), earlier, _if(heard < ended, heard, ended))
    core_seconds = attempts.c.cores * _larger(_if(measured, results.c.wall_seconds, ended - heard), 0)
    queued = sa.select(sa.func.max(history.c.time)).where(
        history.c.job_id == attempts.c.job_id,
        history.c.attempt < attempts.c.number,
        attempts.c.speculative.is_(None),
        history.c.state == State.WAITING.value,
    )
    went_wrong = attempts.c.outcome != Outcome.SUCCEEDED.value
    saved = attempts.c.cores * sa.func.coalesce(attempts.c.saved_seconds, 0)
    is_last = (jobs.c.attempts == attempts.c.number) & jobs.c.state.in_([state.value for state in FINAL])
    # A job that has come back from the archive was counted when it first ended.
    is_last &= jobs.c.booked == 0
    has_started = measured | attempts.c.started_at.is_not(None)
    columns = {
        "job_id": attempts.c.job_id,
        "number": attempts.c.number,
        "began": began,
        "ended": ended,
        "owner": jobs.c.owner,
        "owner_group": jobs.c.owner_group,
        "site": pilots.c.site,
        "job_type": jobs.c.job_type,
        "parent_id": jobs.c.parent_id,
        "outcome": sa.func.coalesce(attempts.c.outcome, "open"),
        "cause": _if(went_wrong, sa.func.substr(attempts.c.message, 1, NAME_CHARACTERS), ""),
        "cpu_seconds": _if(measured, results.c.cpu_seconds),
        "core_seconds": core_seconds,
        "measured_seconds": _if(measured, attempts.c.cores * results.c.wall_seconds),
        "wasted_seconds": _if(went_wrong, _larger(core_seconds - saved, 0)),
        "busy_seconds": _if(pilots.c.lease_seconds == 0, core_seconds),
        "wait_seconds": _if(
            closed, began - sa.func.coalesce(queued.scalar_subquery(), attempts.c.matched_at)
        ),
        "jobs": _if(is_last),
        "attempts": _if(closed),
        "starts": _if(closed & has_started),
        "failures": _if(attempts.c.outcome.in_([outcome.value for outcome in _FAILURES])),
        "losses": _if(attempts.c.outcome.in_([outcome.value for outcome in _LOSSES])),
        "running": _if(~closed & attempts.c.started_at.is_not(None)),
        PEAK: sa.func.coalesce(results.c.memory_mb, 0),
    }
    own_result = (results.c.job_id == attempts.c.job_id) & (results.c.number == attempts.c.number)
    joined = (
        attempts.join(jobs, jobs.c.id == attempts.c.job_id)
        .join(pilots, pilots.c.id == attempts.c.pilot_id)
        .outerjoin(results, own_result)
    )
    named = (value.label(name) for name, value in columns.items())
    return sa.select(*named).select_from(joined).where(which, attempts.c.number > jobs.c.booked).subquery()


def during(period: Period) -> sa.ColumnElement[bool]:
    ends_later = attempts.c.closed_at.is_(None) | (attempts.c.closed_at >= period.since)
    return ends_later & (attempts.c.matched_at < period.until)


def pilot_facts(now: float) -> sa.Subquery:
    """A row for each pilot that has run, whose `core_seconds` are all that it held. Direct mode has none."""
    gone = sa.func.coalesce(pilots.c.ended_at, pilots.c.started_at)
    ended = _larger(_if(pilots.c.state == PilotState.RUNNING.value, now, gone), pilots.c.started_at)
    cores = sa.func.json_extract(pilots.c.node, "$.total.cores", type_=REAL)
    return (
        sa.select(
            pilots.c.site,
            pilots.c.started_at.label("began"),
            ended.label("ended"),
            (cores * (ended - pilots.c.started_at)).label("core_seconds"),
        )
        .where(pilots.c.started_at.is_not(None), pilots.c.lease_seconds == 0, pilots.c.node != "")
        .subquery()
    )
