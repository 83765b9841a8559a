"""For systems with no bulk status: a poll asks about a fixed number of jobs, which take turns."""

import itertools
import threading
from collections.abc import Iterable

from dirac_wms.agents.batch.base import State, Status

ASKED_IN_A_POLL = 200
_UNASKED = (0, Status(State.UNKNOWN, reason="it has not had its turn to be asked about"))


class PollOrder:
    """Keeps the last answer for each batch id. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._turns = itertools.count(1)
        self._answers: dict[str, tuple[int, Status]] = {}

    def due(self, ids: Iterable[str]) -> list[str]:
        """An end is final, and a system may forget a job once it has told of that."""
        with self._lock:
            last = {each: self._answers.get(each, _UNASKED) for each in ids}
        alive = [each for each in last if last[each][1].state is not State.ENDED]
        # One miss proves nothing, so it is asked about again before it is repeated.
        alive.sort(key=lambda each: (last[each][1].state is not State.MISSING, last[each][0]))
        return alive[:ASKED_IN_A_POLL]

    def note(self, status: Status) -> Status:
        with self._lock:
            self._answers[status.batch_id] = (next(self._turns), status)
        return status

    def amend(self, status: Status) -> None:
        """For news that came in another way. The job keeps its turn, and one that isn't known stays so."""
        with self._lock:
            if known := self._answers.get(status.batch_id):
                self._answers[status.batch_id] = (known[0], status)

    def recall(self, batch_id: str) -> Status:
        with self._lock:
            _, status = self._answers.get(batch_id, _UNASKED)
        return _UNASKED[1] if status.state is State.MISSING else status

    def forget(self, ids: Iterable[str]) -> None:
        with self._lock:
            for each in ids:
                self._answers.pop(each, None)

    def count_queued(self) -> int:
        with self._lock:
            return sum(it.state is State.QUEUED and not it.stuck for _, it in self._answers.values())
