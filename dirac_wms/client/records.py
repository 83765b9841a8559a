"""The values that a client takes and gives."""

from collections.abc import Iterable, Sequence
from typing import NotRequired, SupportsIndex, TypedDict

from dirac_wms.core import records

# One job's id or handle, or several of those and ranges, such as `[7, "10-20"]`.
Ids = SupportsIndex | str | Iterable[SupportsIndex | str]
# One logical name, folder or pattern, or several.
Names = str | Sequence[str]
# What `Client.wait` knows of the jobs so far.
Progress = records.Tally


class Changes(records.Changes):
    """A job that was already as asked is neither changed nor refused."""

    postponed: NotRequired[list[records.Refusal]]  # only from `delete`


class JobOutput(TypedDict):
    """Where one job's output was written. `Folder` is None if the job has none.

    Only a merged output has a `Receipt`, which is that file's path.
    """

    JobID: int
    ParentID: int | None
    Status: str
    Attempt: int
    Folder: str | None
    Receipt: str | None


class FetchedFile(TypedDict):
    Name: str
    Size: int
    SHA256: str  # empty if it was registered unread
    Adler32: NotRequired[str]  # only then
    Path: str


class Listener:
    """Hears how long work is going. This one ignores it all: override what you want to show."""

    # How often at most `Client.wait` gets counts. It returns as soon as the jobs end, whatever this is.
    refresh_seconds = 20

    def warned(self, message: str) -> None:
        """Something that a person should know, though the work goes on."""

    def progressed(self, task: str, done: int, total: int) -> None:
        """`total` is 0 when it isn't known."""

    def counted(self, progress: Progress) -> None:
        """How far the jobs that are being waited for have come."""


def listed_ids(ids: Ids) -> list[int | str]:
    """A handle and NumPy's integers become plain ones. The server refuses what is no id."""
    items = ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    return [
        item.__index__() if isinstance(item, SupportsIndex) and not isinstance(item, bool) else str(item)
        for item in items
    ]


def selection(ids: Ids, group: str) -> dict[str, object]:
    """The arguments by which an operation is told its jobs."""
    return {"ids": listed_ids(ids), "group": group}
