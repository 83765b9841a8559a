"""Admits or refuses a request before its body is read. Users and pilots have separate limits."""

import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import NoReturn

from dirac_wms.api.http.threads import PARTY, FairPool, Party
from dirac_wms.core.errors import Unavailable
from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.limits import MB
from dirac_wms.core.pacing import Pacer
from dirac_wms.core.urgency import mark_urgent
from dirac_wms.services.common.settings import Limits

_CAUSES = {
    "rate": "requests a second (overload.user_rate)",
    "queue": "requests waiting for their turn (overload.user_queue or overload.pilot_queue)",
    "connections": "requests open at once (overload.connections)",
    "bodies": "bytes of requests under way (overload.body_mb)",
    "replies": "bytes of replies under way (overload.body_mb)",
}
# What a request that waits for its token to be checked costs, besides its body.
_REQUEST_BYTES = 8 * 1024


def fits(amount: int, own: int, used: int, size: int) -> bool:
    """Nobody may come to hold more than was free. So one party gets half, and any number leave some over.

    What is larger than the whole gets in alone, as it otherwise never would.
    """
    return not used or own + amount <= size - used


class Capacity:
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


class Overloaded(Unavailable):
    """Nothing was changed, so even a request that isn't otherwise safe to repeat may be."""

    code = "overloaded"


class TooManyRequests(Overloaded):
    """The caller has had its share, and others may still get in."""

    code = "too_many_requests"


class Lane:
    """All that one kind of caller may use."""

    def __init__(self, name: str, threads: int, queue: int, requests: int, limits: Limits) -> None:
        on_start = None if name == "users" else mark_urgent
        self.name = name
        self.work = FairPool(threads, name, on_start)
        self.storage = FairPool(limits.storage_threads, f"{name}-storage", on_start)
        self.queue = queue
        body_bytes = limits.body_mb * MB
        self.rooms = {
            "connections": Capacity(requests),
            "bodies": Capacity(body_bytes),
            "replies": Capacity(body_bytes),
        }
        self.refusals = Counter(dict.fromkeys(_CAUSES, 0))

    @property
    def waiting(self) -> int:
        return self.work.waiting + self.storage.waiting

    def refuse(self, limit: str, own_fault: bool, seconds: float = 1) -> NoReturn:
        self.refusals[limit] += 1
        kind, words = (TooManyRequests, "you have") if own_fault else (Overloaded, "the server has")
        raise kind(f"{words} too many {_CAUSES[limit]}", limit=limit, retry_after=math.ceil(seconds))


class Ticket:
    """What one request holds. The running task's blocking work is done in its party's name from now on."""

    def __init__(self, lane: Lane, party: str, pacer: Pacer | None = None, owner: str = "") -> None:
        self._lane = lane
        self._party = party
        self._taken: dict[Capacity, int] = {}
        PARTY.set(Party(party, lane.work, lane.storage, pacer, owner))

    def take(self, limit: str, amount: int, force: bool = False) -> None:
        """Raises Overloaded, unless it is too late to refuse and so `force` is given."""
        room = self._lane.rooms[limit]
        taken = self._taken.get(room, 0)
        # A body that comes in chunks is judged as if it had declared its size so far.
        own, used = room.held[self._party] - taken, room.used - taken
        if not force and not fits(taken + amount, own, used, room.size):
            self._lane.refuse(limit, own > 0)
        room.add(self._party, amount)
        self._taken[room] = taken + amount

    def give_back(self) -> None:
        while self._taken:
            room, amount = self._taken.popitem()
            room.add(self._party, -amount)


class Admission:
    """`connections` is how many the process can have. An eighth is left for those with no request yet."""

    def __init__(
        self, limits: Limits, connections: int, waiting_syncs: Callable[[], int], pacer: Pacer | None = None
    ) -> None:
        self._pacer = pacer
        self.users = Lane("users", limits.user_threads, limits.user_queue, connections // 4, limits)
        self.pilots = Lane("pilots", limits.pilot_threads, limits.pilot_queue, connections * 5 // 8, limits)
        # A pilot whose token waited behind slow requests would lose its lease.
        self.strangers = Lane("strangers", limits.token_threads, 0, 0, limits)
        self.lanes = (self.users, self.pilots, self.strangers)
        self._rates = Rates(limits.user_rate, limits.user_burst)
        self._waiting_syncs = waiting_syncs

    def waiting(self, lane: Lane) -> int:
        return lane.waiting + (self._waiting_syncs() if lane is self.pilots else 0)

    def admit(self, caller: Caller) -> Ticket:
        if caller.role in (Role.PILOT, Role.AGENT):
            lane = self.pilots
            party = f"pilot {caller.pilot_id}" if caller.pilot_id else f"agent {caller.token_id}"
            own = lane.rooms["connections"].held[party]
        else:
            lane, party = self.users, f"user {caller.owner}"
            own = lane.work.waiting_for(party) + lane.storage.waiting_for(party)
        if not fits(1, own, self.waiting(lane), lane.queue):
            lane.refuse("queue", own > 0)
        if lane is self.users and (seconds := self._rates.take(party, time.monotonic())):
            lane.refuse("rate", True, seconds)
        return _open(lane, party, self._pacer if lane is self.users else None, caller.owner)

    def admit_anonymous(self, address: str) -> Ticket:
        """For what needs no token. A full queue doesn't keep it out, or /metrics couldn't tell of one."""
        return _open(self.users, address)

    def admit_stranger(self, address: str, early_bytes: int) -> Ticket:
        """For as long as it takes to look a token up."""
        ticket = Ticket(self.strangers, address)
        ticket.take("bodies", _REQUEST_BYTES + early_bytes)
        return ticket

    def close(self) -> None:
        """Waits for the work that has begun, but not for storage elements."""
        for lane in self.lanes:
            lane.work.shutdown()


def _open(lane: Lane, party: str, pacer: Pacer | None = None, owner: str = "") -> Ticket:
    ticket = Ticket(lane, party, pacer, owner)
    ticket.take("connections", 1)
    return ticket
