"""What `why` answers with."""

from enum import StrEnum
from typing import NotRequired, TypedDict

from dirac_wms.core.records import CheckpointRecord, FailureCause


class Wait(StrEnum):
    """The kinds of cause, beyond the filter's own."""

    # Before a job is in a grid queue
    HOLD = "hold"
    DEPENDENCY = "dependency"
    MISSING_DATA = "missing_data"
    NOT_BEFORE = "not_before"
    RETRY = "retry"
    PREPARING = "preparing"
    OPEN = "open"
    # No CE would take it
    OWNER = "owner"
    NO_SITE = "no_site"
    LIMIT = "limit"
    SCOUT = "scout"
    # Some CE would
    NO_AGENT = "no_agent"
    PILOTS_FAILING = "pilots_failing"
    MAKING_ROOM = "making_room"
    SHARE = "share"
    OWN_JOBS = "own_jobs"
    PILOTS_QUEUED = "pilots_queued"
    BUSY = "busy"
    NEXT = "next"
    # It doesn't wait
    LEASED = "leased"
    STRAGGLER = "straggler"
    ENDED = "ended"
    UNEXAMINED = "unexamined"


class Obstacle(TypedDict):
    Kind: str
    Reason: str


class SiteVerdict(TypedDict):
    Site: str
    CE: str
    Eligible: bool
    Obstacles: list[Obstacle]
    Pilots: int
    QueuedPilots: int
    FailedPilots: int  # in a row, within the last hour
    Note: str  # on its agent and pilots


class Place(TypedDict):
    Place: int  # 1 is next
    OwnJobsAhead: int
    OtherJobsAhead: int  # an estimate


class Cause(TypedDict):
    Kind: str
    Reason: str
    Jobs: int
    JobID: int  # one of them, or 0 for a file
    AtLeast: NotRequired[bool]  # there were too many to count
    WaitsForJobs: NotRequired[list[int]]
    WaitsForFiles: NotRequired[list[str]]
    Sites: NotRequired[list[SiteVerdict]]
    Line: NotRequired[Place]
    Help: NotRequired[str]
    Changes: NotRequired[dict[str, str]]  # for `modify`
    Command: NotRequired[str]


class Explanation(TypedDict):
    JobID: int  # 0 for a file
    Status: str
    Settled: bool  # the server has no check of these jobs outstanding
    Causes: list[Cause]
    FailureCauses: NotRequired[list[FailureCause]]  # of a parent's subjobs
    ErrorLine: NotRequired[str]
    Checkpoint: NotRequired[CheckpointRecord]
    Sizing: NotRequired[str]  # what a parent is measuring, and what it has found


def cause(kind: str, reason: str, jobs: int, job_id: int) -> Cause:
    return {"Kind": str(kind), "Reason": reason, "Jobs": jobs, "JobID": job_id}
