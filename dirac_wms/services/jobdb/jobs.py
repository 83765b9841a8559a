"""A row of the jobs table."""

from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any

import msgspec

from dirac_wms.core.campaigns.progress import JobKind
from dirac_wms.core.checkpoints import Checkpoint
from dirac_wms.core.learning import Learned
from dirac_wms.core.states import State

_NOTHING = Learned()
_STATES = {state.value: state for state in State}


@dataclass(frozen=True, slots=True)
class Second:
    """An open attempt beside the one that its job's row shows. It has what that row has of the first."""

    number: int
    site: str
    state: State
    application_status: str = ""


@dataclass(slots=True)
class Job:
    """The fields are the table's columns, in order. Those from `state` on can change."""

    id: int
    kind: str
    parent_id: int
    position: int
    owner: str
    owner_group: str
    name: str
    job_type: str
    job_group: str
    listed_group: str | None
    submitted_at: float
    max_failures: int = 0
    max_losses: int = 0
    state: State = State.READY
    minor_status: str = ""
    application_status: str = ""
    site: str = ""
    exit_code: int | None = None
    attempts: int = 0
    failures: int = 0
    losses: int = 0
    interruptions: int = 0
    changes: str = ""
    queue_id: int = 0
    due_at: float | None = None
    watching: bool = False
    updated_at: float = 0
    learned: str | None = None
    version: int = 1  # of the program that its open or last attempt has, until the Optimizer takes it up
    booked: int = 0
    second_attempt: str | None = None
    numbered: int | None = None

    @classmethod
    def from_row(cls, row: Any) -> "Job":
        job = cls(*row)
        job.state = _STATES[job.state]
        return job

    @property
    def is_parent(self) -> bool:
        return self.kind == JobKind.PARENT

    @property
    def is_merge(self) -> bool:
        return self.kind == JobKind.MERGE

    @property
    def learning(self) -> Learned:
        return decode_learned(self.learned)

    @learning.setter
    def learning(self, learning: Learned) -> None:
        self.learned = msgspec.json.encode(learning).decode()

    @property
    def has_lost_output(self) -> bool:
        """Whether that of its last attempt was deleted before it came back from the archive."""
        return bool(self.booked) and self.learning.deleted_output == self.attempts

    @property
    def second(self) -> Second | None:
        return decode_second(self.second_attempt)

    @second.setter
    def second(self, second: Second | None) -> None:
        self.second_attempt = msgspec.json.encode(second).decode() if second else None

    @property
    def last_attempt(self) -> int:
        """The highest number. It is above `attempts` while a second attempt runs, and after one has lost."""
        return max(self.attempts, self.numbered) if self.numbered else self.attempts

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The one that its next attempt is to start from."""
        saving = self.learning.saving if self.learned else None
        return saving.last if saving and saving.last and saving.last.version == self.version else None

    @property
    def root_id(self) -> int:
        """The submission that this job came from, which holds its description."""
        return self.parent_id or self.id


_COLUMNS = [field.name for field in fields(Job)]
CHANGEABLE = _COLUMNS[_COLUMNS.index("state") :]
# A state is stored as its plain text, which the drivers bind much faster.
_PLAIN = ["state._value_" if name == "state" else name for name in _COLUMNS]
as_row = attrgetter(*_PLAIN)
changeable_values = attrgetter(*_PLAIN[-len(CHANGEABLE) :])


def decode_learned(text: str | None) -> Learned:
    return msgspec.json.decode(text, type=Learned) if text else _NOTHING


def decode_second(text: str | None) -> Second | None:
    return msgspec.json.decode(text, type=Second) if text else None


def decode_changes(text: str) -> dict[str, str]:
    return msgspec.json.decode(text, type=dict[str, str]) if text else {}


def merge_changes(text: str, changes: dict[str, str]) -> str:
    return msgspec.json.encode({**decode_changes(text), **changes}).decode()
