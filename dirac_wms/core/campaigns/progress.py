"""A parent's state, which follows from its subjobs' counts."""

from dataclasses import dataclass, field
from enum import StrEnum

from dirac_wms.core.campaigns.merging import Layout
from dirac_wms.core.states import FINAL, State
from dirac_wms.core.text import plural

TRIPPED_REASON = "Held because its first"
RESTORED_REASON = "Held since a restore"
# A kill lets the Splitter make so many more subjobs, as Killed, if that completes the campaign.
_FEW_UNMADE = 250


class JobKind(StrEnum):
    JOB = "job"  # a plain job or a subjob
    MERGE = "merge"
    PARENT = "parent"


class Intent(StrEnum):
    """What was last asked of a whole campaign. It also applies to subjobs that don't exist yet."""

    RUN = "run"
    HOLD = "hold"
    KILL = "kill"


class Phase(StrEnum):
    CHECK = "check"  # the Splitter must look at what the whole campaign depends on
    BLOCKED = "blocked"  # it waits for other jobs, or for files to match a pattern
    REFUSED = "refused"  # it can't be split, as when a dependency has failed
    OPEN = "open"  # it may gain subjobs, and has no merges yet
    SPLITTING = "splitting"
    CUT_SHORT = "cut"  # it was killed while it was split, and the subjobs that are not made count as Killed
    SPLIT = "split"


class Breaker(StrEnum):
    """Holds a campaign whose first jobs all fail. It trips once, so that a release is respected."""

    ARMED = "armed"
    TRIPPED = "tripped"  # the subjobs are being held
    OFF = "off"


class Mending(StrEnum):
    """The pass that a new version of the program is making over the subjobs."""

    FAILED = "failed"  # it restarts those that have failed
    STOPPING = "stopping"  # it takes back the old results, and meanwhile no subjob enters a queue
    STARTING = "starting"


class Closing(StrEnum):
    """How an open-ended campaign was told to close."""

    WHOLLY = "wholly"
    PARTLY = "partly"  # without the files that it can't take


@dataclass(slots=True)
class Progress:
    """A parent's subjobs have the consecutive ids from `first_id`, and `created` of them exist so far."""

    job_id: int
    first_id: int
    total: int  # with the merge jobs, which come last
    leaves: int  # without them
    fan_in: int = 0
    created: int = 0
    phase: Phase = Phase.SPLITTING
    blocker: str = ""  # why it is blocked or refused
    intent: Intent = Intent.RUN
    reason: str = ""  # of the intent
    changes: str = ""  # what `modify` asked for, as JSON
    merged: bool = False  # the final merge is Outputready
    breaker: Breaker = Breaker.ARMED
    misfires: int = 0  # subjobs that ran and failed for good
    # When a subjob first started, or the campaign came back from its end, and how many were final then.
    pace_since: float | None = None
    pace_from: int = 0
    merge_status: str | None = None  # what the final merge said that it did
    versions: str | None = None  # once it is mended, `results_by_version` between commas
    mending: str | None = None  # a Mending
    mended: int = 0  # how many subjobs that pass has seen
    # The Layout's text, if it has values or split nodes. Then `merged` and `fan_in` are unused, and
    # `merge_status` is set only once it has ended with all of its results.
    blocks: str | None = None
    # These are None unless it is open-ended. The files that are done or failed are among those taken.
    files_taken: int | None = None
    files_done: int | None = None
    files_failed: int | None = None
    files_waiting: int | None = None
    files_refused: int | None = None  # that no subjob could be made for
    closing: str | None = None  # a Closing
    counts: dict[State, int] = field(default_factory=dict)

    @property
    def last_id(self) -> int:
        return self.first_id + self.total - 1

    @property
    def layout(self) -> Layout:
        if self.blocks:
            return Layout.read(self.blocks)
        return Layout.of_one(self.leaves, self.fan_in if self.total > self.leaves else None)

    @property
    def merges(self) -> Layout | None:
        return self.layout if self.total > self.leaves else None

    def ids(self, positions: range) -> range:
        return range(self.first_id + positions.start, self.first_id + positions.stop)

    @property
    def results_by_version(self) -> list[int]:
        """How many subjobs are Outputready with each version of the program, from the first on."""
        if self.versions is None:
            return [self.counts.get(State.OUTPUTREADY, 0)]
        return [int(count) for count in self.versions.split(",")]

    @results_by_version.setter
    def results_by_version(self, counts: list[int]) -> None:
        self.versions = ",".join(map(str, counts))

    @property
    def version(self) -> int:
        """The newest, which every attempt that starts is given."""
        return self.versions.count(",") + 1 if self.versions else 1

    @property
    def finished(self) -> int:
        return sum(self.counts.get(state, 0) for state in FINAL)

    @property
    def is_splitting(self) -> bool:
        """The rest of one that was cut short are made once a subjob is rescheduled, which may need them."""
        if self.phase is Phase.OPEN:
            return self.created < self.total
        return self.phase is Phase.SPLITTING or (
            self.phase is Phase.CUT_SHORT and self.intent is not Intent.KILL
        )

    @property
    def is_closed(self) -> bool:
        """Whether it has all the subjobs that it will have, made or not."""
        return self.phase in (Phase.SPLITTING, Phase.CUT_SHORT, Phase.SPLIT)

    @property
    def files_left_out(self) -> int:
        return (self.files_waiting or 0) + (self.files_refused or 0)

    def kill(self, reason: str) -> None:
        self.intent, self.reason = Intent.KILL, reason
        if self.phase is Phase.SPLITTING and self.total - self.created > _FEW_UNMADE:
            self.phase = Phase.CUT_SHORT

    def shown_counts(self) -> dict[str, int]:
        """The states that occur. Subjobs that aren't made yet count as Ready, unless they never will be."""
        state = parent_state(self)[0]
        unmade = State.KILLED if self.phase is Phase.CUT_SHORT else state if state in FINAL else State.READY
        counts = {**self.counts, unmade: self.counts.get(unmade, 0) + self.total - self.created}
        return {state.value: counts[state] for state in State if counts.get(state)}

    def seconds_left(self, now: float) -> int | None:
        """At the pace so far, if there is one. It reads no subjob, so it suits a long listing."""
        done = 0 if self.phase is Phase.OPEN else self.finished - self.pace_from
        if self.pace_since is None or done <= 0 or parent_state(self)[0] is not State.RUNNING:
            return None
        return round((self.total - self.finished) * (now - self.pace_since) / done)

    @property
    def may_have_stragglers(self) -> bool:
        return any(map(self.counts.get, (State.RUNNING, State.DONE))) and bool(self.finished)

    def should_trip(self, limit: int) -> bool:
        """Holding is worth an owner's attention only while as many again could be saved."""
        unstarted = self.counts.get(State.WAITING, 0) + self.total - self.created
        return (
            self.breaker is Breaker.ARMED
            and self.intent is Intent.RUN
            and 0 < limit <= min(self.misfires, unstarted)
            and not self.counts.get(State.OUTPUTREADY)
        )


def parent_state(progress: Progress) -> tuple[State, str]:
    state, minor_status = _state_by_subjobs(progress)
    return (State.READY, "Being mended") if progress.mending and state in FINAL else (state, minor_status)


def _state_by_subjobs(progress: Progress) -> tuple[State, str]:
    phase = progress.phase
    if phase is Phase.SPLIT and progress.finished == progress.total:
        state, status = _ending(progress)
        left_out = progress.files_left_out
        return state, status + f"; closed without {plural(left_out, 'file')}" * bool(left_out)
    if progress.intent is Intent.KILL and phase is not Phase.SPLIT:
        if progress.is_splitting or progress.finished < progress.created:
            return State.READY, f"{progress.reason}: its subjobs are being ended"
        return State.KILLED, progress.reason
    if phase is Phase.REFUSED:
        # One that was open may have subjobs.
        return State.FAILED if progress.finished == progress.created else State.RUNNING, progress.blocker
    if progress.intent is Intent.HOLD:
        return State.HELD, progress.reason
    if phase is Phase.OPEN:
        state = State.WAITING if progress.pace_since is None else State.RUNNING
        return state, progress.blocker or "Open for more subjobs"
    if phase is not Phase.SPLIT:
        return State.READY, progress.blocker or "Being split"
    if progress.pace_since is not None:
        return State.RUNNING, "Subjobs are running"
    return State.WAITING, "No subjob has started yet"


def _ending(progress: Progress) -> tuple[State, str]:
    failed, killed = progress.counts.get(State.FAILED, 0), progress.counts.get(State.KILLED, 0)
    if progress.merged or (progress.blocks and progress.merge_status):
        # A user's own program says no more than any job that has finished.
        status = "Merged" if progress.merge_status in (None, "Finished") else str(progress.merge_status)
        gaps = f"{'' if status == 'Merged' else ';'} without {failed + killed} of {progress.leaves} subjobs"
        return State.OUTPUTREADY, status + gaps * bool(failed or killed)
    if not failed and not killed:
        return State.OUTPUTREADY, "All subjobs succeeded"
    if progress.intent is Intent.KILL:
        return State.KILLED, progress.reason
    parts = [f"{count} {word}" for count, word in ((failed, "failed"), (killed, "killed")) if count]
    return State.FAILED, f"Of {progress.total} subjobs, {' and '.join(parts)}"
