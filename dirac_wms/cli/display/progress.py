"""Tells the user how a client's work is going: a live bar on a terminal, and a few lines elsewhere."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from dirac_wms.cli.display.tables import failure_lines, percentages, time_left
from dirac_wms.cli.display.text import is_terminal, note, plural, printable, warn
from dirac_wms.client import Client, Listener, Progress
from dirac_wms.core.states import FINAL, State
from dirac_wms.core.text import files_by_state

if TYPE_CHECKING:
    from dirac_wms.cli.display.terminal import Bar

# Work that ends sooner gets no bar, and so doesn't pay for importing one.
_QUIET_SECONDS = 0.3
# Off a terminal the pause between reports grows, so that a day's wait doesn't flood a log.
_FIRST_PAUSE_SECONDS = 3.0
_LONGEST_PAUSE_SECONDS = 300.0
_DETAIL_LINES = 10


class Reporter(Listener):
    refresh_seconds = 1

    def __init__(self, *, attended: bool = True, clock: Callable[[], float] = time.monotonic) -> None:
        """`attended` says that someone could release a held campaign."""
        self._on_terminal = is_terminal(sys.stderr)
        self._attended = attended
        self._clock = clock
        self._started = clock()
        self._bar: Bar | None = None
        self._holds: dict[int, str] = {}
        self._reported: list[str] = []
        self._pause_seconds = _FIRST_PAUSE_SECONDS
        self._next_report = self._started + _FIRST_PAUSE_SECONDS

    def __enter__(self) -> Reporter:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def warned(self, message: str) -> None:
        self.clear()
        warn(message)

    def progressed(self, task: str, done: int, total: int) -> None:
        if self._bar or self._clock() - self._started > _QUIET_SECONDS:
            self._show(task, done, total, f"{100 * done // total}%" if total else f"{done:,}")

    def counted(self, progress: Progress) -> None:
        if progress["final"]:
            return
        counts, parents = progress["counts"], progress["parents"]
        self._announce_holds(progress)
        total = sum(counts.values())
        label, shares, details = plural(total, "job"), percentages(counts), _details(progress)
        seconds = [left for job in parents if (left := job.get("SecondsLeft")) is not None]
        summary = f"{shares}; {time_left(max(seconds))}" if seconds else shares
        if self._on_terminal:
            self._show(label, sum(counts.get(state, 0) for state in FINAL), total, summary, details)
        elif (parents or total > 1) and self._is_worth_a_report([shares, *details]):
            note("\n  ".join([f"{label}: {summary or 'not split yet'}", *details]))

    def clear(self) -> None:
        """Erases the bar, so that something else can be printed."""
        if self._bar:
            self._bar.close()
            self._bar = None

    def _announce_holds(self, progress: Progress) -> None:
        holds = {
            job["JobID"]: job["MinorStatus"] for job in progress["parents"] if job["Status"] == State.HELD
        }
        for job, reason in holds.items():
            if self._attended and self._holds.get(job) != reason:
                self.warned(
                    f"job {job} is held until `dirac-wms release {job}` or `kill`. {printable(reason)}"
                )
        self._holds = holds

    def _is_worth_a_report(self, facts: list[str]) -> bool:
        if facts == self._reported or self._clock() < self._next_report:
            return False
        self._reported = facts
        self._pause_seconds = min(2 * self._pause_seconds, _LONGEST_PAUSE_SECONDS)
        self._next_report = self._clock() + self._pause_seconds
        return True

    def _show(self, label: str, done: int, total: int, detail: str, lines: Sequence[str] = ()) -> None:
        if not self._on_terminal:
            return
        if not self._bar:
            from dirac_wms.cli.display.terminal import Bar

            self._bar = Bar()
        self._bar.show(printable(label), done, total, detail, lines)


def _details(progress: Progress) -> list[str]:
    """Why parents aren't split yet, and why their subjobs failed."""
    lines = []
    for job in progress["parents"]:
        if job["Status"] == State.READY:
            lines.append(f"Job {job['JobID']}: {printable(job['MinorStatus'])}")
        if "Files" in job:
            until = f" is open until `dirac-wms close {job['JobID']}`" * job["Open"]
            lines.append(f"Job {job['JobID']}{until}. {files_by_state(job['Files'])}")
        lines += failure_lines(job)
    return lines[:_DETAIL_LINES]


@contextmanager
def connect(reporter: Reporter | None = None) -> Iterator[Client]:
    """A client of the user's server. When the block ends, its progress bar is gone."""
    with reporter or Reporter() as listener, Client(listener=listener) as client:
        yield client
