"""Which queues' jobs have proved very short. It is only a hint, so it lives in memory."""

from dirac_wms.services.common.cache import Cache

SHORT_SECONDS = 0.25
AHEAD_SECONDS = 1.0
_PROOF_JOBS = 4


class RunTimes:
    def __init__(self) -> None:
        self._streaks: Cache[int, tuple[int, float]] = Cache(20_000)
        self.short: set[int] = set()

    def record(self, queue_id: int, seconds: float) -> None:
        if seconds > SHORT_SECONDS:
            self.forget(queue_id)
            return
        count, mean = self._streaks.get(queue_id) or (0, 0.0)
        self._streaks.put(queue_id, (count + 1, mean + (seconds - mean) / min(count + 1, 32)))
        if count + 1 >= _PROOF_JOBS:
            self.short.add(queue_id)

    def forget(self, queue_id: int) -> None:
        self._streaks.put(queue_id, (0, 0.0))
        self.short.discard(queue_id)

    def jobs_ahead(self, queue_id: int, slots: int) -> int:
        """About a second of work, and never more jobs than have proved short in a row."""
        count, mean = self._streaks.get(queue_id) or (0, 0.0)
        return min(count, int(slots * AHEAD_SECONDS / max(mean, 0.002))) if count >= _PROOF_JOBS else 0
