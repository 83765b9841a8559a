"""Finds out how jobs ended, and has their files in place by the time that it says so."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dirac_wms.core.states import FINAL, State
from dirac_wms.drmaa.book import Book
from dirac_wms.drmaa.const import JobState
from dirac_wms.drmaa.delivery import deliver
from dirac_wms.drmaa.link import Link
from dirac_wms.drmaa.results import JobInfo, aborted, info_of, state_of
from dirac_wms.drmaa.submission import Submission

BATCH = 200
_BEYOND_ANY_LOG = 2**61
_HOLD_SECONDS = 5


class Outcome(NamedTuple):
    state: str
    info: JobInfo


class Outcomes:
    def __init__(self, link: Link, book: Book) -> None:
        self._link = link
        self._book = book
        self.known: dict[int, Outcome] = {}
        self.submissions: dict[int, Submission] = {}
        self.delivered: set[int] = set()
        self.start_afresh()

    def start_afresh(self) -> None:
        self._delivering = threading.Lock()

    def submission(self, root_id: int) -> Submission | None:
        """None for a job that only has the session's JobGroup."""
        if root_id not in self.submissions:
            found = Submission.read(self._link.call("getJobJDL", id=root_id), self._link.name)
            if not found:
                return None
            self.submissions[root_id] = found
        return self.submissions[root_id]

    def settle(self, ids: Sequence[int], also: Iterable[int] = ()) -> None:
        """Afterwards each job is `known`, unless it runs again or has been reaped.

        Those in `also` will soon be asked for, and share the calls if that causes no wait.
        """
        for start in range(0, len(ids), BATCH):
            if wanted := {job_id for job_id in ids[start : start + BATCH] if job_id not in self.known}:
                self._settle(wanted, {job_id for job_id in also if job_id not in self.known})

    def _settle(self, wanted: set[int], also: set[int]) -> None:
        book, link = self._book, self._link
        with book.changed:
            numbers = {job_id: book.ended[job_id] for job_id in wanted | also if job_id in book.ended}
            for job_id in book.unmade.intersection(numbers):
                self.known[job_id] = Outcome(JobState.FAILED, aborted(job_id))
                del numbers[job_id]
        if not numbers:
            return
        records = {record["JobID"]: record for record in link.items("getJobs", ids=list(numbers))}
        found = {}
        for job_id, parameters in self._parameters(list(numbers)).items():
            record = records[job_id]
            if record["Status"] not in FINAL:
                with book.changed:
                    book.revive(job_id, numbers[job_id])
                continue
            if _is_dying(record, parameters):
                if job_id not in wanted:
                    continue
                parameters = self._last_words(job_id)
            found[job_id] = Outcome(state_of(record, 0), info_of(record, parameters))
            if record["Status"] == State.FAILED and found[job_id].state == JobState.FAILED:
                # DRMAA has no place for a cause. With no id in it, a bulk's is logged once.
                link.listener.warned(f"a job failed: {record['MinorStatus']}")
        self._deliver(found)

    def _deliver(self, found: dict[int, Outcome]) -> None:
        book = self._book
        with self._delivering:
            with book.changed:
                roots = {n: book.roots[n] for n in found if n in book.roots and n not in self.known}
            targets = {}
            for job_id, root_id in roots.items():
                has_run = "exit_status" in found[job_id].info.resourceUsage
                submission = self.submission(root_id) if has_run and job_id not in self.delivered else None
                if submission and (files := submission.targets(root_id, job_id)):
                    targets[job_id] = files
            # On a shared file system such a job would have failed as it started.
            for job_id in deliver(self._link, targets, self.delivered) if targets else ():
                found[job_id] = Outcome(JobState.FAILED, aborted(job_id, found[job_id].info.resourceUsage))
            self.known.update((job_id, found[job_id]) for job_id in roots)

    def _parameters(self, ids: list[int]) -> dict[int, dict[str, Any]]:
        return {item["JobID"]: item["Parameters"] for item in self._link.items("getJobParameters", ids=ids)}

    def _last_words(self, job_id: int) -> dict[str, Any]:
        """A log ends once its pilot has reported, or the server has given up on that."""
        place = {"id": job_id, "offset": _BEYOND_ANY_LOG}
        while not (piece := self._link.held_call("getJobLogPiece", _HOLD_SECONDS, None, **place))["ended"]:
            if piece["status"] not in FINAL:
                break
        return self._parameters([job_id])[job_id]


def _is_dying(record: dict[str, Any], parameters: dict[str, Any]) -> bool:
    """A job is Killed at once, and its payload ends and is accounted for a little later.

    It may be running although the server never heard of its start.
    """
    is_stopped = record["Status"] == State.KILLED and parameters.get("Outcome") == "stopped"
    return is_stopped and "ExecutionTime" not in parameters
