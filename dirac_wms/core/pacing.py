"""Shares the server's CPU time among owners, so that one owner's long work can't delay the others.

Work is charged to its owner. An owner who has used up a small budget is held to a share of the time, but only
while an owner who hasn't is being served. So nobody is slowed on a server that has nothing else to do.
"""

import contextlib
import gc
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

from dirac_wms.core.errors import Unavailable

T = TypeVar("T")

# In seconds of work: at once, and for each second that passes.
BURST_SECONDS, SHARE = 0.3, 0.2
_MOST_DEBT_SECONDS = 2.0
# An owner counts as being served for this long after a request or a match.
_SERVED_SECONDS = 0.25
# Work that can't give way must leave gaps beforehand. For it, they count for this many times its length.
_LONG_WORK_FACTOR = 10
# An owner counts as a heavy user for this long after running out.
_HEAVY_SECONDS = 1.0
# A step takes a few microseconds.
_STEPS_A_CHECK = 300
# So many steps may have made enough objects for a full garbage collection to stop every thread for long.
_STEPS_OF_A_HEAP = 200_000
_QUIET_SECONDS, _LATEST_COLLECTION_SECONDS = 10, 600
_NEVER = 2**30
# A step of parsing takes up to 100 bytes. Requests parse one large JDL an owner, and few huge ones.
LARGE_STEPS, HUGE_STEPS = 20_000, 500_000
HUGE_PARSES = 2


class Budget:
    """Seconds that are spent, and that come back at a steady rate."""

    def __init__(self, burst: float, rate: float, most_debt: float) -> None:
        self._burst, self._rate, self._most_debt = burst, rate, most_debt
        self._left, self._at = burst, time.monotonic()

    def left(self) -> float:
        return min(self._left + (time.monotonic() - self._at) * self._rate, self._burst)

    def spend(self, seconds: float) -> None:
        self._left, self._at = max(self.left() - seconds, -self._most_debt), time.monotonic()


class TooManySteps(Exception):
    """See `at_most`."""


class FairSemaphore:
    """A semaphore that lets threads in first come, first served."""

    def __init__(self, places: int, stopping: threading.Event) -> None:
        self._places, self._stopping = places, stopping
        self._moved = threading.Condition()
        self._members: list[object] = []

    def __len__(self) -> int:
        """Counts the holders as well as those who wait."""
        return len(self._members)

    def enter(self, member: object) -> None:
        """Raises Unavailable once the server is stopping. Call `leave` in either case."""
        with self._moved:
            self._members.append(member)
            while member not in self._members[: self._places]:
                if self._stopping.is_set():
                    raise Unavailable("the server is stopping")
                self._moved.wait(1)

    def leave(self, member: object) -> None:
        with self._moved:
            self._members.remove(member)
            self._moved.notify_all()


class Pacer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._budgets: dict[str, Budget] = {}
        self._heavy_until: dict[str, float] = {}
        # By owner, their longest recent piece of work, and until when it is recent.
        self._longest: dict[str, tuple[float, float]] = {}
        # The two owners who were served last, since one of them is always somebody else.
        self._served = [("", -math.inf)] * 2
        self._stopping = threading.Event()
        self._thresholds: tuple[int, int, int] | None = None  # the collector's, while it is put off
        self._put_off_at = self._heap_grew_at = 0.0
        self._large_parses = defaultdict[str, FairSemaphore](lambda: FairSemaphore(1, self._stopping))
        self._huge_parses = FairSemaphore(HUGE_PARSES, self._stopping)

    def serve(self, owner: str) -> None:
        """Notes that this owner is waiting for something now."""
        now = time.monotonic()
        if now >= self._heavy_until.get(owner, 0):
            last, before = self._served
            self._served = [(owner, now), before if last[0] == owner else last]

    def charge(self, owner: str, seconds: float) -> None:
        with self._lock:
            if owner not in self._budgets:
                self._budgets[owner] = Budget(BURST_SECONDS, SHARE, _MOST_DEBT_SECONDS)
            budget, now = self._budgets[owner], time.monotonic()
            longest, until = self._longest.get(owner, (0, 0))
            if seconds > longest or now > until:
                self._longest[owner] = seconds, now + seconds * _LONG_WORK_FACTOR
            if seconds >= (left := budget.left()):
                self._heavy_until[owner] = now + _HEAVY_SECONDS + max(seconds - left, 0) / SHARE
            # Time that nobody else wanted leaves no debt.
            budget.spend(seconds if self._others_served(owner) > 0 else min(seconds, left))

    def delay(self, owner: str) -> float:
        """For how many seconds this owner's work should wait, as things stand."""
        budget = self._budgets.get(owner)
        return max(min(-budget.left() / SHARE, self._others_served(owner)), 0) if budget else 0

    def _others_served(self, owner: str) -> float:
        last, before = self._served
        seconds = max(_SERVED_SECONDS, _LONG_WORK_FACTOR * self._longest.get(owner, (0, 0))[0])
        return (before if last[0] == owner else last)[1] + seconds - time.monotonic()

    @contextlib.contextmanager
    def charging(self, owner: str, may_wait: bool = False) -> Iterator["Meter"]:
        """Charges what this thread does meanwhile. With `may_wait`, `pace` waits while over the share."""
        outer, meter = _HERE.meter, Meter(self, owner, may_wait)
        _HERE.meter = meter
        try:
            yield meter
        finally:
            _HERE.meter = outer
            seconds = meter.settle()
            if outer:
                outer.lent_seconds -= seconds

    @contextlib.contextmanager
    def serving_request(self, owner: str) -> Iterator[None]:
        """Waits while the owner is over their share, and charges them. A large parse keeps its place."""
        self.wait(owner)
        with self.charging(owner, may_wait=True) as meter:
            meter.is_request = True
            try:
                yield
            finally:
                for semaphore in meter.semaphores:
                    semaphore.leave(meter)

    def semaphores_for(self, owner: str, steps: int) -> list[FairSemaphore]:
        """Those that a parse must hold. The owner's comes first, so no owner is twice in the shared one."""
        with self._lock:
            return [self._large_parses[owner], self._huge_parses][
                : (steps > LARGE_STEPS) + (steps > HUGE_STEPS)
            ]

    def wait(self, owner: str) -> None:
        """Raises Unavailable once the server is stopping."""
        budget = self._budgets.get(owner)
        # The debt that the owner's other threads add meanwhile is theirs to wait for.
        end = time.monotonic() - (budget.left() / SHARE if budget else 0)
        while (seconds := min(self.delay(owner), end - time.monotonic())) > 0 and not self._stopping.wait(
            seconds
        ):
            pass
        if self._stopping.is_set():
            raise Unavailable("the server is stopping")

    def stop(self) -> None:
        self._stopping.set()

    def put_off_collection(self) -> None:
        with self._lock:
            self._heap_grew_at = time.monotonic()
            if not self._thresholds:
                self._thresholds, self._put_off_at = gc.get_threshold(), self._heap_grew_at
                gc.set_threshold(*self._thresholds[:2], _NEVER)

    def collect(self) -> bool:
        """A duty of each server: does the full collection that was put off, at a quiet moment if it can."""
        now = time.monotonic()
        is_quiet = now > max(self._served[0][1], self._heap_grew_at) + _QUIET_SECONDS
        if self._thresholds and (is_quiet or now > self._put_off_at + _LATEST_COLLECTION_SECONDS):
            with self._lock:
                gc.set_threshold(*self._thresholds)
                self._thresholds = None
            gc.collect()
        return False


class Meter:
    """One thread's work for one owner."""

    def __init__(self, pacer: Pacer, owner: str, may_wait: bool) -> None:
        self.owner = owner
        self.may_wait = may_wait
        self.steps = 0
        self.next_check = _STEPS_A_CHECK
        self.most_steps = math.inf
        self.lent_seconds = 0.0  # that other threads have worked for this one
        self.is_request = False
        self.parsing_since: int | None = None  # in steps
        self.semaphores: list[FairSemaphore] = []  # that it has entered
        self._pacer = pacer
        self._clock = time.thread_time()
        self._heap_at = _STEPS_OF_A_HEAP

    def settle(self) -> float:
        """Charges what hasn't been, and returns this thread's own part of that."""
        before, self._clock = self._clock, time.thread_time()
        self._pacer.charge(self.owner, self._clock - before + self.lent_seconds)
        self.lent_seconds = 0.0
        return self._clock - before

    def check(self) -> None:
        self.next_check = self.steps + _STEPS_A_CHECK
        if self.steps > self.most_steps:
            raise TooManySteps
        if self.may_wait:
            if self.steps > self._heap_at:
                self._heap_at = self.steps + _STEPS_OF_A_HEAP
                self._pacer.put_off_collection()
            self.settle()
            self._pacer.wait(self.owner)
            # What `at_most` bounds needs no place, and may be parsed for something that others wait for.
            if self.is_request and self.parsing_since is not None and self.most_steps == math.inf:
                for semaphore in self._pacer.semaphores_for(self.owner, self.steps - self.parsing_since)[
                    len(self.semaphores) :
                ]:
                    self.semaphores.append(semaphore)
                    semaphore.enter(self)


class _Here(threading.local):
    meter: Meter | None = None


_HERE = _Here()


def pace(steps: int = 1) -> None:
    """Call it in any loop whose length a user sets, but with no lock held. In a client it does nothing."""
    if meter := _HERE.meter:
        meter.steps += steps
        if meter.steps >= meter.next_check:
            meter.check()


def paced(items: Iterable[T]) -> Iterator[T]:
    for item in items:
        pace()
        yield item


def give_way() -> None:
    """`pace` for long steps, such as a transaction each."""
    pace(_STEPS_A_CHECK)


def present_meter() -> Meter | None:
    return _HERE.meter


@contextlib.contextmanager
def parsing() -> Iterator[None]:
    """For steps that each take memory. After many of them, a request waits for a place."""
    meter = _HERE.meter
    if not meter:
        yield
        return
    meter.parsing_since = meter.steps
    try:
        yield
    finally:
        meter.parsing_since = None


def steps_parsed() -> int:
    """So far within `parsing`."""
    meter = _HERE.meter
    return meter.steps - meter.parsing_since if meter and meter.parsing_since is not None else 0


@contextlib.contextmanager
def without_waiting() -> Iterator[None]:
    """For a transaction, or whatever else others may be waiting for."""
    meter = _HERE.meter
    if not (meter and meter.may_wait):
        yield
        return
    meter.may_wait = False
    try:
        yield
    finally:
        meter.may_wait = True


@contextlib.contextmanager
def at_most(steps: int) -> Iterator[None]:
    """Makes `pace` raise TooManySteps after about so many."""
    outer = _HERE.meter
    meter = _HERE.meter = outer or Meter(Pacer(), "", may_wait=False)
    before, meter.most_steps = meter.most_steps, meter.steps + steps
    try:
        yield
    finally:
        meter.most_steps, _HERE.meter = before, outer
