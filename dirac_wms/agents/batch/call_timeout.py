"""For client libraries that would wait far longer for an answer than a CE may."""

import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any, TypeVar

from dirac_wms.agents.batch.errors import Rejected, Uncertain

T = TypeVar("T")


class CallTimeout:
    """Runs each call in a thread of its own, and leaves it behind when the time is up. Thread-safe."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._closed: Future[Any] = Future()

    def run(self, call: Callable[[], T], peer: str) -> T:
        """Returns or raises what `call` does, or else raises Uncertain."""
        if self._closed.done():
            raise Rejected("the agent is stopping")
        answer: Future[T] = Future()

        def run() -> None:
            try:
                answer.set_result(call())
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        wait([answer, self._closed], self._seconds, FIRST_COMPLETED)
        if answer.done():
            return answer.result()
        if self._closed.done():
            raise Uncertain("the agent is stopping")
        raise Uncertain(f"{peer} gave no answer in {self._seconds:g} s")

    def close(self) -> None:
        """Ends every wait."""
        with suppress(InvalidStateError):
            self._closed.set_result(None)
