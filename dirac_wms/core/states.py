"""Job states, and the one table of moves between them."""

from enum import StrEnum


class State(StrEnum):
    READY = "Ready"
    WAITING = "Waiting"
    QUEUED = "Queued"
    RUNNING = "Running"
    SUSPENDED = "Suspended"
    DONE = "Done"
    OUTPUTREADY = "Outputready"
    RESCHEDULED = "Rescheduled"
    HELD = "Held"
    FAILED = "Failed"
    KILLED = "Killed"


FINAL = frozenset({State.OUTPUTREADY, State.FAILED, State.KILLED})
# A job in one of these states has an open attempt, and with Speculate it may have a second.
LEASED = frozenset({State.QUEUED, State.RUNNING, State.SUSPENDED, State.DONE})

_ENDS = {State.FAILED, State.KILLED}
MOVES: dict[State, set[State]] = {
    # Outputready is for a subjob whose input has all been withdrawn.
    State.READY: {State.WAITING, State.HELD, State.OUTPUTREADY, *_ENDS},
    State.WAITING: {State.QUEUED, State.READY, State.HELD, *_ENDS},
    State.QUEUED: {State.RUNNING, State.WAITING, State.HELD, State.RESCHEDULED, *_ENDS},
    # These two go back a step only when a second attempt takes over.
    State.RUNNING: {State.DONE, State.SUSPENDED, State.RESCHEDULED, State.QUEUED, *_ENDS},
    State.DONE: {State.OUTPUTREADY, State.RESCHEDULED, State.QUEUED, State.RUNNING, State.SUSPENDED, *_ENDS},
    State.SUSPENDED: {State.RUNNING, State.DONE, State.RESCHEDULED, *_ENDS},
    State.OUTPUTREADY: {State.RESCHEDULED},
    State.RESCHEDULED: {State.READY, State.HELD, *_ENDS},
    State.HELD: {State.READY, *_ENDS},
    State.FAILED: {State.RESCHEDULED},
    State.KILLED: {State.RESCHEDULED},
}
