"""Reports that the server hasn't acknowledged yet."""

from __future__ import annotations

import time

from dirac_wms.wire.messages import CALL_BYTES, Report

_MAX_REPORTS = 2000
_FAULT_BYTES = 100
_STORED_BYTES = 300
_IMPLIED = {"exited": ("started",), "ended": ("started", "exited")}


class Outbox:
    """Keeps them in order, and drops one that a later report of its attempt implies."""

    def __init__(self) -> None:
        self._reports: dict[tuple[int, int, str], tuple[float, Report]] = {}
        self.results = 0  # how many of them are last reports

    def __len__(self) -> int:
        return len(self._reports)

    @property
    def waiting_since(self) -> float:
        """When the oldest report was made. There must be one."""
        return next(iter(self._reports.values()))[0]

    def add(self, report: Report) -> None:
        for event in _IMPLIED.get(report["event"], ()):
            self._reports.pop((report["job"], report["attempt"], event), None)
        self._reports[_key(report)] = (time.monotonic(), report)
        self.results += report["event"] == "ended"

    def batch(self) -> list[Report]:
        """The oldest reports, as many as one call may carry."""
        batch: list[Report] = []
        room = CALL_BYTES
        for _, report in self._reports.values():
            if "files" in report:
                room -= sum(len(file.get("data", "")) for file in report["files"].values())
            if "faults" in report or "stored" in report:
                room -= _FAULT_BYTES * len(report.get("faults", ()))
                room -= _STORED_BYTES * len(report.get("stored", ()))
            if batch and (room < 0 or len(batch) == _MAX_REPORTS):
                break
            batch.append(report)
        return batch

    def acknowledge(self, batch: list[Report]) -> None:
        for report in batch:
            # One that took its place during the call has yet to be sent.
            if (kept := self._reports.get(_key(report))) and kept[1] == report:
                del self._reports[_key(report)]
            self.results -= report["event"] == "ended"


def _key(report: Report) -> tuple[int, int, str]:
    return report["job"], report["attempt"], report["event"]
