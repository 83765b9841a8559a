"""The values that a client takes and gives."""

from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict

# One job id, or several ids and ranges, such as `[7, "10-20"]`.
Ids = int | str | Sequence[int | str]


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
    ParentID: NotRequired[int]
    Index: NotRequired[int]
    Subjobs: NotRequired[dict[str, int]]


class Refusal(TypedDict):
    JobID: int
    Reason: str


class Changes(TypedDict):
    """A job that was already as asked is neither changed nor refused."""

    changed: int
    refused: list[Refusal]


class JobOutput(TypedDict):
    """Where one job's output was written. `Folder` is None if the job has none."""

    JobID: int
    ParentID: int | None
    Status: str
    Attempt: int
    Folder: str | None


class Listener:
    """Hears how long work is going. This one ignores it all: override what you want to show."""

    # How often `Client.wait` asks for the counts. It returns as soon as the jobs end, whatever this is.
    refresh_seconds = 20

    def warned(self, message: str) -> None:
        """Something that a person should know, though the work goes on."""

    def progressed(self, task: str, done: int, total: int) -> None:
        """`total` is 0 when it isn't known."""

    def counted(self, counts: Mapping[str, int]) -> None:
        """The jobs that are being waited for, by state."""
