"""Sends a request's blocking work to the threads of its kind of caller, in that caller's name."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar

from dirac_wms.api.pools import FairPool
from dirac_wms.core.pacing import Pacer

T = TypeVar("T")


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
