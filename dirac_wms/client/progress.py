"""Shows how a wait is going: one line on a terminal, and a bar in a notebook."""

import html
import os
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dirac_wms.client.records import Listener, Progress
from dirac_wms.core.records import JobRecord
from dirac_wms.core.states import FINAL, State
from dirac_wms.core.text import printable, time_left

_BAR_CHARACTERS = 20
_PACKAGE = os.path.dirname(__file__)


def summary(record: JobRecord) -> str:
    """One line on how far a job or a campaign has come."""
    counts, status = record.get("Subjobs"), record["Status"]
    if not counts:
        return printable(f"{status}: {record['MinorStatus']}" if record["MinorStatus"] else status)
    parts = ", ".join(f"{counts[state]:,} {state}" for state in reversed(State) if counts.get(state))
    seconds = None if status in FINAL else record.get("SecondsLeft")
    return printable(f"{status}: {parts}" + ("" if seconds is None else f"; {time_left(seconds)}"))


class Forwarder(Listener):
    """Passes everything on. Warnings that the client's own listener would drop become Python's."""

    refresh_seconds = 1

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def warned(self, message: str) -> None:
        if type(self._listener) is not Listener:
            self._listener.warned(message)
            return
        level, frame = 1, sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
            level, frame = level + 1, frame.f_back
        warnings.warn(message, stacklevel=level)

    def progressed(self, task: str, done: int, total: int) -> None:
        self._listener.progressed(task, done, total)

    def counted(self, progress: Progress) -> None:
        self._listener.counted(progress)


class Bar(ABC):
    def show(self, record: JobRecord) -> None:
        counts = record.get("Subjobs") or {record["Status"]: 1}
        done = sum(counts.get(state, 0) for state in FINAL)
        self._draw(f"Job {record['JobID']}", done, max(1, sum(counts.values())), summary(record))

    @abstractmethod
    def _draw(self, label: str, done: int, total: int, detail: str) -> None: ...


class _TextBar(Bar):
    """On a terminal it redraws one line. Elsewhere each change is a line."""

    def __init__(self, in_place: bool) -> None:
        self._in_place = in_place
        self._last = ""

    def _draw(self, label: str, done: int, total: int, detail: str) -> None:
        filled = "#" * (_BAR_CHARACTERS * done // total)
        line = f"{label} [{filled:-<{_BAR_CHARACTERS}}] {done:,}/{total:,} {detail}"
        if line != self._last:
            self._last = line
            # The terminal is told not to wrap meanwhile, since a wrapped line can't be redrawn.
            self._write(f"\r\x1b[K\x1b[?7l{line}\x1b[?7h" if self._in_place else f"{line}\n")

    def close(self) -> None:
        if self._in_place and self._last:
            self._write("\n")

    def _write(self, text: str) -> None:
        with suppress(OSError, ValueError):
            print(text, end="", file=sys.stderr, flush=True)


class _NotebookBar(Bar):
    def __init__(self) -> None:
        self._display: Any = None

    def _draw(self, label: str, done: int, total: int, detail: str) -> None:
        text = f"{done:,}/{total:,} {detail}"
        bundle = {
            "text/plain": f"{label} {text}",
            "text/html": f'{label} <progress value="{done}" max="{total}"></progress> {html.escape(text)}',
        }
        if self._display:
            self._display.update(bundle, raw=True)
        else:
            self._display = sys.modules["IPython.display"].display(bundle, raw=True, display_id=True)


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    return hasattr(shell, "kernel")


@contextmanager
def progress_bar(wanted: bool | None) -> Iterator[Bar | None]:
    """With None there is one only in a notebook or on a terminal."""
    on_terminal = bool(sys.stderr) and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    if wanted is False or not (wanted or on_terminal or _in_notebook()):
        yield None
        return
    bar = _NotebookBar() if _in_notebook() else _TextBar(on_terminal)
    try:
        yield bar
    finally:
        if isinstance(bar, _TextBar):
            bar.close()
