"""The records that the server returns and the Python API hands on.

A docstring on one would become part of the OpenAPI document.
"""

from collections.abc import Mapping
from typing import NotRequired, TypedDict

from dirac_wms.core.errors import Conflict


class Failure(TypedDict):
    Cause: str
    Count: int  # of the subjobs that failed so
    JobID: int  # one of them


class FailureCause(Failure):
    ErrorLine: str  # from the standard error of JobID, or empty
    ErrorID: str  # with Cause, it selects these subjobs in listJobs


class StragglerRecord(TypedDict):
    JobID: int
    Site: str
    Host: str  # empty if it isn't known
    Seconds: int  # that it has run, without the time that it was suspended
    UsualSeconds: int  # for as much work
    SecondAttemptSite: NotRequired[str]  # while it has one


class Stragglers(TypedDict):
    Count: int
    AtLeast: NotRequired[bool]  # too many subjobs run to look at each
    Worst: list[StragglerRecord]


class FileCounts(TypedDict):
    Waiting: int  # for a subjob
    Processing: int  # their subjobs haven't ended
    Done: int
    Failed: int  # their subjobs failed or were killed, or none could be made


class CheckpointRecord(TypedDict):
    Number: int  # counted from the job's start
    Attempt: int  # that saved it
    Time: str
    Seconds: int  # of work that it holds
    Bytes: int


class JobRecord(TypedDict):
    JobID: int
    Owner: str
    OwnerGroup: str
    Site: str
    Type: str
    JobName: str
    JobGroup: str
    SubmissionDate: str
    SubmissionTime: str
    Status: str
    MinorStatus: str
    ApplicationStatus: str
    ExitCode: int | None
    Attempts: int
    Attempt: NotRequired[int]  # the one that it shows, if a second attempt has a higher number
    ParentID: NotRequired[int]
    Index: NotRequired[int]
    IsMerge: NotRequired[bool]
    Archived: NotRequired[bool]
    Version: NotRequired[int]  # of its program, if that isn't the first. A parent has the newest.
    Versions: NotRequired[dict[str, int]]  # of a mended parent: its Outputready subjobs, by version
    Subjobs: NotRequired[dict[str, int]]
    Open: NotRequired[bool]
    Files: NotRequired[FileCounts]
    SecondsLeft: NotRequired[int | None]
    Stragglers: NotRequired[Stragglers | None]
    Failures: NotRequired[list[Failure]]
    FailureCauses: NotRequired[list[FailureCause]]
    ErrorLine: NotRequired[str]
    ErrorID: NotRequired[str]
    Checkpoint: NotRequired[CheckpointRecord]
    OutputFetched: NotRequired[str]
    OutputExpires: NotRequired[str]
    SubjobOutputExpires: NotRequired[str]
    OutputDeleted: NotRequired[bool]


class Tally(TypedDict):
    final: bool
    counts: dict[str, int]  # jobs by state, with subjobs in place of their parent
    parents: list[JobRecord]  # the first 20


class HistoryRecord(TypedDict):
    JobID: int
    Attempt: int
    Status: str
    MinorStatus: str
    Source: str
    Time: str


class EventRecord(HistoryRecord):
    ParentID: int | None
    Owner: str
    Cursor: str


class Refusal(TypedDict):
    JobID: int
    Reason: str


class Copy(TypedDict):
    JobID: int
    CopyID: int


class Changes(TypedDict):
    changed: int
    refused: list[Refusal]
    copies: NotRequired[list[Copy]]  # of archived jobs that were rescheduled


class Mended(TypedDict):
    JobID: int
    Version: int
    Changed: list[str]  # the first attributes and files that differ from the version before
    Done: bool  # it has reached every subjob, and with `all` every later stage
    NotRedone: list[Refusal]  # later stages that can't be brought back from the archive


class ReplicaRecord(TypedDict):
    Element: str
    State: str  # good, suspect, unchecked, bad, copying or failed
    Path: str
    Error: str


class DataRecord(TypedDict):
    Name: str
    Size: int
    SHA256: str  # empty if it was registered unread
    Adler32: NotRequired[str]  # only then
    Owner: str
    Group: str
    Readers: list[str]  # all who can read it
    JobID: int | None  # of the job that made it
    Created: str
    OutdatedBy: NotRequired[int]  # the job with ReplaceOutput that has yet to replace it
    Metadata: dict[str, bool | int | float | str]
    Replicas: list[ReplicaRecord]


class InputChange(TypedDict):
    Name: str
    Change: str  # replaced, removed, deselected by the job's query, or restored


class DerivedJob(TypedDict):
    JobID: int
    ParentID: int | None
    Owner: str
    Stage: int
    IsMerge: bool
    Status: str | None  # none for another user's
    Files: list[str]  # the first of its files in the catalogue
    FileCount: int
    Changes: list[InputChange]  # the first of its own inputs that are not as it read them
    Stale: bool  # by those, or by a stale job before it
    Superseded: bool  # a later submission has replaced its result
    Redone: bool  # by this redo, or by one that were asked for now
    Refusal: str  # why it is stale and not redone, or empty


class DerivedStage(TypedDict):
    Stage: int
    JobID: int  # of the submission
    Owner: str
    Archived: bool
    Jobs: int
    Stale: int
    Redone: int


class Derivation(TypedDict):
    Names: int  # how many files were meant
    Stages: list[DerivedStage]
    Jobs: list[DerivedJob]
    Complete: bool  # Jobs has all that Stages counts


def why_outdated(name: str, job_id: int) -> str:
    return f"{name} is an old result, which job {job_id} was to replace and hasn't"


def outdated_error(old: Mapping[str, int]) -> Conflict:
    """`old` has each file's name, with the job that was to replace it."""
    more = f", and {len(old) - 1:,} more are" if len(old) > 1 else ""
    cause = why_outdated(*next(iter(old.items())))
    return Conflict(f"{cause}{more}. Reschedule that job, or wait for it", outdated=len(old))


def shown_attempt(job: JobRecord) -> int:
    """The number of the attempt that the job's status, output and logs are of."""
    return job.get("Attempt", job["Attempts"])
