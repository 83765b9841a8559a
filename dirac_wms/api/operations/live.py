"""Seeing into and steering running jobs, and the credentials that they may be given."""

from typing import Annotated, Literal

from msgspec import Meta

from dirac_wms.api.operations.arguments import Id, Ids, Name, Seconds
from dirac_wms.api.operations.table import USERS, Context, Effect, Table
from dirac_wms.core.limits import QUANTITY
from dirac_wms.core.records import Changes
from dirac_wms.services.auth.delegation import CredentialRecord
from dirac_wms.services.common.notifications import Notification
from dirac_wms.services.control.commands import Resume, Suspend
from dirac_wms.services.jobdb.selection import Selection
from dirac_wms.services.live.log_stream import OPEN_SECONDS
from dirac_wms.services.monitoring.follow_log import LogPiece
from dirac_wms.wire.live import Stream

table = Table()


@table.add(USERS, Effect.READS)
async def get_job_log_piece(
    c: Context,
    id: Id,
    stream: Stream = "stdout",
    attempt: Annotated[int, Meta(ge=0, le=QUANTITY)] = 0,
    offset: Annotated[int, Meta(ge=0, le=2**61)] = 0,
    timeout_seconds: Seconds = 5,
) -> LogPiece:
    """The next piece of a job's log, once there is one. Pass its `attempt` and `offset` to the next call."""
    follower = c.wms.follow_log(c.caller, id, stream, attempt, offset)

    def is_worth_sending(piece: LogPiece) -> bool:
        return bool(piece["data"]) or piece["ended"] or (piece["started"] and piece["attempt"] != attempt)

    def wakes_on(notification: Notification) -> bool:
        # Not on every job's end, which on a busy server would have each follower ask all the time.
        return id in notification.followed

    return await c.watch.until(
        follower.look, is_worth_sending, wakes_on, min(timeout_seconds, OPEN_SECONDS / 4)
    )


@table.add(USERS, Effect.CHANGES)
def suspend_jobs(c: Context, ids: Ids = (), group: Name = "") -> Changes:
    """Stops running payloads, which keep their slots."""
    return c.wms.control.run(Suspend(c.caller), Selection.parse(c.caller, ids, group))


@table.add(USERS, Effect.CHANGES)
def resume_jobs(c: Context, ids: Ids = (), group: Name = "") -> Changes:
    """Lets suspended payloads go on."""
    return c.wms.control.run(Resume(c.caller), Selection.parse(c.caller, ids, group))


@table.add(USERS, Effect.CHANGES)
def delegate_credential(c: Context, secret: str) -> CredentialRecord:
    """Stores a token or an X.509 proxy for those of the caller's jobs that ask, in place of the last one."""
    return c.wms.live.delegation.delegate(c.caller, secret)


@table.add(USERS, Effect.READS)
def list_credentials(c: Context) -> list[CredentialRecord]:
    """What the caller has delegated, and when it expires."""
    return c.wms.live.delegation.records(c.caller)


@table.add(USERS, Effect.CHANGES)
def revoke_credentials(c: Context, kind: Literal["", "token", "proxy"] = "", owner: Name = "") -> int:
    """Removes delegated credentials, from running jobs too. Returns how many there were."""
    return c.wms.live.delegation.revoke(c.caller, [kind] if kind else ["token", "proxy"], owner)
