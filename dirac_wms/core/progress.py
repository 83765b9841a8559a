"""A parent's state, which follows from its subjobs' counts."""

from dataclasses import dataclass, field
from enum import StrEnum

from dirac_wms.core.states import FINAL, State


class Kind(StrEnum):
    JOB = "job"  # a plain job or a subjob
    PARENT = "parent"


class Intent(StrEnum):
    """What was last asked of a whole campaign. It also applies to subjobs that don't exist yet."""

    RUN = "run"
    HOLD = "hold"
    KILL = "kill"


@dataclass(slots=True)
class Progress:
    """A parent's subjobs have the consecutive ids from `first_id`, and `created` of them exist so far."""

    job_id: int
    first_id: int
    total: int
    created: int = 0
    splitting: bool = True
    started: bool = False
    intent: Intent = Intent.RUN
    reason: str = ""  # of the intent
    changes: str = ""  # what `modify` asked for, as JSON
    counts: dict[State, int] = field(default_factory=dict)

    @property
    def last_id(self) -> int:
        return self.first_id + self.total - 1

    def shown_counts(self) -> dict[str, int]:
        """The states that occur. A subjob that the Splitter hasn't reached counts as Ready."""
        counts = {**self.counts, State.READY: self.counts.get(State.READY, 0) + self.total - self.created}
        return {state.value: counts[state] for state in State if counts.get(state)}


def parent_state(progress: Progress) -> tuple[State, str]:
    counts = progress.counts
    if not progress.splitting and sum(counts.get(state, 0) for state in FINAL) == progress.total:
        return _ending(progress)
    if progress.intent is Intent.HOLD:
        return State.HELD, progress.reason
    if progress.splitting:
        return State.READY, "Being split"
    if progress.started:
        return State.RUNNING, "Subjobs are running"
    return State.WAITING, "No subjob has started yet"


def _ending(progress: Progress) -> tuple[State, str]:
    failed, killed = progress.counts.get(State.FAILED, 0), progress.counts.get(State.KILLED, 0)
    if not failed and not killed:
        return State.OUTPUTREADY, "All subjobs succeeded"
    if progress.intent is Intent.KILL:
        return State.KILLED, progress.reason
    parts = [f"{count} {word}" for count, word in ((failed, "failed"), (killed, "killed")) if count]
    return State.FAILED, f"Of {progress.total} subjobs, {' and '.join(parts)}"
