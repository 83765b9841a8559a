"""Samples many payloads' usage together, since waking the pilot costs more than a sample does."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from dirac_wms.pilot.common.loop import Loop, Timer

log = logging.getLogger(__name__)

# A sample may come early by this share of its pause, to go with others.
_EARLY = 0.5


class Watch(Protocol):
    is_slow: bool  # it would hold the others up

    def look(self) -> Callable[[], object]:
        """Returns the part that blocks."""

    def judge(self) -> None:
        """After that has run. It may ask for another sample."""


class Sampler:
    def __init__(self, loop: Loop, before_each: Callable[[], object]) -> None:
        self._loop = loop
        self._before_each = before_each
        self._windows: dict[Watch, tuple[float, float]] = {}
        self._timer: Timer | None = None
        self._due = math.inf

    def __len__(self) -> int:
        return len(self._windows)

    def add(self, watch: Watch, seconds: float, may_be_early: bool = True) -> None:
        due = time.monotonic() + seconds
        self._windows[watch] = (due - _EARLY * seconds * may_be_early, due)
        self._wake_by(due)

    def remove(self, watch: Watch) -> None:
        self._windows.pop(watch, None)

    def _wake_by(self, due: float) -> None:
        if due < self._due:
            if self._timer:
                self._timer.cancel()
            self._due, self._timer = due, self._loop.after(due - time.monotonic(), self._go_round)

    def _go_round(self) -> None:
        now, self._due = time.monotonic(), math.inf
        ready = [watch for watch, (earliest, _) in self._windows.items() if earliest <= now]
        self._windows.update(dict.fromkeys(ready, (math.inf, math.inf)))
        self._wake_by(min((due for _, due in self._windows.values()), default=math.inf))
        if ready:
            self._before_each()
        quick = [watch for watch in ready if not watch.is_slow]
        for group in filter(None, [quick, *([watch] for watch in ready if watch.is_slow)]):
            judge = partial(self._judge, group)
            self._loop.in_background(partial(_run_all, [watch.look() for watch in group]), judge, judge)

    def _judge(self, group: list[Watch], _: object) -> None:
        for watch in group:
            if watch in self._windows:
                watch.judge()


def _run_all(tasks: list[Callable[[], object]]) -> None:
    for task in tasks:
        try:
            task()
        except Exception:
            log.exception("A payload couldn't be measured")
