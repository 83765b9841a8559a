"""How something scarce is shared out among callers."""

from collections import Counter, OrderedDict


def fits(amount: int, own: int, used: int, size: int) -> bool:
    """Nobody may come to hold more than was free. So one party gets half, and any number leave some over.

    What is larger than the whole gets in alone, as it otherwise never would.
    """
    return not used or own + amount <= size - used


class Room:
    """Places or bytes, by who holds them."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self.held = Counter[str]()

    def add(self, party: str, amount: int) -> None:
        self.used += amount
        self.held[party] += amount
        if not self.held[party]:
            del self.held[party]


class Rates:
    """A token bucket for each party, kept as the time at which it will be full again."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._cost_seconds = 1 / per_second
        self._burst_seconds = (burst - 1) / per_second
        self._full_at: OrderedDict[str, float] = OrderedDict()

    def take(self, party: str, now: float) -> float:
        """0 if the party may go on, or else how long it has to wait. A refusal costs it nothing."""
        owed_seconds = max(self._full_at.get(party, now) - now, 0)
        if owed_seconds > self._burst_seconds + self._cost_seconds / 1000:
            return owed_seconds - self._burst_seconds
        self._full_at[party] = now + owed_seconds + self._cost_seconds
        self._full_at.move_to_end(party)
        if self._full_at[oldest := next(iter(self._full_at))] < now:
            del self._full_at[oldest]
        return 0
