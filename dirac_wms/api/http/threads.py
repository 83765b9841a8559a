"""Runs requests' blocking work in threads, round-robin among callers, so none can delay the others."""

import asyncio
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar

from dirac_wms.core.pacing import Pacer

T = TypeVar("T")
_Task = tuple[str, Future[Any], Callable[[], Any]]


class FairPool:
    """The last quarter of the threads is for parties with none, as work may be slow as well as plentiful."""

    def __init__(self, threads: int, name: str, on_start: Callable[[], None] | None = None) -> None:
        self._threads = threads
        self._for_anyone = max(threads - max(threads // 4, 1), 1)
        self._executor = ThreadPoolExecutor(threads, name, on_start)
        self._lock = threading.Lock()
        self._queues: OrderedDict[str, OrderedDict[Future[Any], Callable[[], Any]]] = OrderedDict()
        self._running = Counter[str]()
        self._busy = 0
        self.waiting = 0

    def waiting_for(self, party: str) -> int:
        return len(self._queues.get(party, ()))

    def submit(self, party: str, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._busy < (self._for_anyone if self._running[party] else self._threads):
                self._executor.submit(self._work, [(party, future, work)])
                self._busy += 1
                self._running[party] += 1
                return future
            self._queues.setdefault(party, OrderedDict())[future] = work
            self.waiting += 1
        future.add_done_callback(partial(self._withdraw, party))
        return future

    def shutdown(self) -> None:
        self._executor.shutdown()

    def _withdraw(self, party: str, future: Future[Any]) -> None:
        """Or a caller who sends and hangs up would fill the queue with bodies that nobody counts."""
        if future.cancelled():
            with self._lock:
                if future in self._queues.get(party, ()):
                    self._remove(party, future)

    def _remove(self, party: str, future: Future[Any]) -> Callable[[], Any]:
        work = self._queues[party].pop(future)
        self.waiting -= 1
        if not self._queues[party]:
            del self._queues[party]
        return work

    def _work(self, first: list[_Task]) -> None:
        """`first` is a list so that the executor doesn't keep that task's body for as long as this runs."""
        task: _Task | None = first.pop()
        while task:
            party, future, work = task
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)
            task = self._next_after(party)

    def _next_after(self, ended: str) -> _Task | None:
        with self._lock:
            self._running[ended] -= 1
            if not self._running[ended]:
                del self._running[ended]
            if ended in self._queues:
                self._queues.move_to_end(ended)
            is_reserve = self._busy > self._for_anyone
            party = next((name for name in self._queues if not (is_reserve and self._running[name])), None)
            if party is None:
                self._busy -= 1
                return None
            self._queues.move_to_end(party)
            self._running[party] += 1
            future = next(iter(self._queues[party]))
            return party, future, self._remove(party, future)


class Party(NamedTuple):
    name: str
    work: FairPool
    # A storage element can hang for its whole time-out, and must not take every thread with it.
    storage: FairPool
    # With these, the work is charged to an owner.
    pacer: Pacer | None = None
    owner: str = ""

    def submit(self, pool: FairPool, work: Callable[[], T]) -> Future[T]:
        if not (pacer := self.pacer):
            return pool.submit(self.name, work)

        def paced() -> T:
            with pacer.serving_request(self.owner):
                return work()

        pacer.serve(self.owner)
        return pool.submit(self.name, paced)


# Whom the running task works for.
PARTY: ContextVar[Party | None] = ContextVar("party", default=None)


class RequestThreads(ThreadPoolExecutor):
    """The loop's executor, behind `asyncio.to_thread`. Its own threads do what is nobody's request."""

    def submit(self, work: Callable[..., T], /, *arguments: Any, **named: Any) -> Future[T]:
        if party := PARTY.get():
            return party.submit(party.work, partial(work, *arguments, **named))
        return super().submit(work, *arguments, **named)


def on_storage(work: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
    if party := PARTY.get():
        return asyncio.wrap_future(party.submit(party.storage, partial(work, *arguments)))
    return asyncio.get_running_loop().run_in_executor(None, work, *arguments)
