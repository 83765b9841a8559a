"""Tells the user how a client's work is going: warnings always, and a progress bar on a terminal."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from dirac_wms.cli.display import percentages
from dirac_wms.cli.text import is_terminal, plural, printable, warn
from dirac_wms.client import Client, Listener
from dirac_wms.core.states import FINAL

if TYPE_CHECKING:
    from dirac_wms.cli.terminal import Bar

# Work that ends sooner gets no bar, and so doesn't pay for importing one.
_QUIET_SECONDS = 0.3


class Reporter(Listener):
    def __init__(self) -> None:
        self._on_terminal = is_terminal(sys.stderr)
        self._started = time.monotonic()
        self._bar: Bar | None = None
        if self._on_terminal:
            self.refresh_seconds = 1

    def __enter__(self) -> Reporter:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def warned(self, message: str) -> None:
        self.clear()
        warn(message)

    def progressed(self, task: str, done: int, total: int) -> None:
        if self._bar or time.monotonic() - self._started > _QUIET_SECONDS:
            self._show(task, done, total, f"{100 * done // total}%" if total else f"{done:,}")

    def counted(self, counts: Mapping[str, int]) -> None:
        total = sum(counts.values())
        done = sum(counts.get(state, 0) for state in FINAL)
        if self._bar or done < total:
            self._show(plural(total, "job"), done, total, percentages(counts))

    def clear(self) -> None:
        """Erases the bar, so that something else can be printed."""
        if self._bar:
            self._bar.close()
            self._bar = None

    def _show(self, label: str, done: int, total: int, detail: str) -> None:
        if not self._on_terminal:
            return
        if not self._bar:
            from dirac_wms.cli.terminal import Bar

            self._bar = Bar()
        self._bar.show(printable(label), done, total, detail)


@contextmanager
def connect(reporter: Reporter | None = None) -> Iterator[Client]:
    """A client of the user's server. When the block ends, its progress bar is gone."""
    with reporter or Reporter() as listener, Client(listener=listener) as client:
        yield client
