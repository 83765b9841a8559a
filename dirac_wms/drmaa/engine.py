"""One open session: what its calls do, on job ids that are numbers."""

import math
import time
from contextlib import suppress
from typing import Any

from dirac_wms.core.errors import NotFound
from dirac_wms.core.states import FINAL, State
from dirac_wms.drmaa import delivery, errors
from dirac_wms.drmaa.book import Book
from dirac_wms.drmaa.const import JobControlAction as Action
from dirac_wms.drmaa.link import Link
from dirac_wms.drmaa.outcomes import BATCH, Outcomes
from dirac_wms.drmaa.results import JobInfo, state_of
from dirac_wms.drmaa.submitter import Submitter
from dirac_wms.drmaa.template import Template

_REAPED = "reaped"
_SPLIT_SECONDS = 60.0
_POLL_SECONDS = 0.5
# Each action's operation and, unless it may find the job as it would leave it, what it then raises.
ACTIONS: dict[str, tuple[str, type[errors.DrmaaException], str]] = {
    Action.HOLD: ("holdJobs", errors.HoldInconsistentStateException, ""),
    Action.RELEASE: ("releaseJobs", errors.ReleaseInconsistentStateException, ""),
    Action.SUSPEND: ("suspendJobs", errors.SuspendInconsistentStateException, "it isn't running"),
    Action.RESUME: ("resumeJobs", errors.ResumeInconsistentStateException, "it isn't suspended"),
    Action.TERMINATE: ("killJobs", errors.InvalidJobException, ""),
}


class Engine:
    """Any thread may call any method. The project's own errors pass through."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._book = Book(link)
        self._outcomes = Outcomes(link, self._book)
        self._submitter = Submitter(link)
        if not link.is_new:
            self._reconnect()

    def start_afresh(self) -> None:
        for part in (self.link, self._book, self._outcomes):
            part.start_afresh()

    def close(self) -> None:
        self.link.close()
        with self._book.changed:
            self._book.changed.notify_all()

    def _reconnect(self) -> None:
        """The book's cursor is older than all that this reads, so no end falls in between."""
        book, link = self._book, self.link
        book.reaped = link.marked(_REAPED)
        self._outcomes.delivered = link.marked(delivery.MARK) - book.reaped
        for root in self._records(group=link.group):
            root_id = root["JobID"]
            if root["Owner"] != link.owner or root.get("ParentID") or root_id in book.reaped:
                continue
            ids, subjobs = range(root_id, root_id + 1), []
            if "Subjobs" in root:
                if not (submission := self._outcomes.submission(root_id)):
                    continue
                if book.reaped.issuperset(ids := submission.ids(root_id)):
                    continue
                subjobs = self._records(ids=[f"{ids[0]}-{ids[-1]}"])
            with book.changed:
                book.add(root_id, ids)
                book.hear([*subjobs, root])

    def _records(self, **selection: object) -> list[dict[str, Any]]:
        with suppress(NotFound):
            return self.link.items("getJobs", **selection)
        return []

    def submit(self, template: Template, indexes: range | None) -> range:
        book = self._book
        with book.changed:
            book.submitting += 1
        try:
            root_id, submission = self._submitter.submit(template, indexes)
            self._outcomes.submissions[root_id] = submission
            with book.changed:
                book.add(root_id, submission.ids(root_id))
        finally:
            with book.changed:
                book.submitting -= 1
                book.changed.notify_all()
        return submission.ids(root_id)

    def status(self, job_id: int) -> str:
        book, outcomes = self._book, self._outcomes
        if job_id in book.reaped:
            raise book.unknown(job_id)
        if outcome := outcomes.known.get(job_id):
            return outcome.state
        root_id = book.roots.get(job_id)
        if root_id is None:
            return state_of(self.link.call("getJobStatus", id=job_id), 0)
        records = self._records(ids=[job_id])
        # A subjob that hasn't been made yet will be as its parent is.
        record = records[0] if records else self.link.call("getJobStatus", id=root_id)
        if record["Status"] not in FINAL:
            submission = outcomes.submission(root_id)
            if not records and record["Status"] in (State.RUNNING, State.DONE):
                record = {**record, "Status": State.WAITING}
            return state_of(record, submission.not_before if submission else 0)
        if not records and record["Subjobs"]:
            return self.status(job_id)
        with book.changed:
            book.hear([record])
        if record["Status"] != State.KILLED:
            outcomes.settle([job_id])
        outcome = outcomes.known.get(job_id)
        return outcome.state if outcome else state_of(record, 0)

    def control(self, job_id: int | None, action: str) -> None:
        """With None, of all those of the session's jobs whose state allows it."""
        book, (operation, refusal, unchanged) = self._book, ACTIONS[action]
        if job_id is None:
            with suppress(NotFound):
                self.link.call(operation, group=self.link.group)
            return
        if job_id in book.reaped:
            raise book.unknown(job_id)
        try:
            book.wait(lambda: book.is_made(job_id), time.monotonic() + _SPLIT_SECONDS)
        except errors.ExitTimeoutException:
            raise errors.TryLaterException(f"job {job_id} has not been split from its parent yet") from None
        changes = self.link.call(operation, ids=[job_id])
        # A job that has ended by itself needs no terminating.
        if changes["refused"] and action != Action.TERMINATE:
            # As in Grid Engine, a job that has started just runs on.
            if action in (Action.HOLD, Action.RELEASE) and self._unfinished([job_id]):
                return
            raise refusal(f"job {job_id}: {changes['refused'][0]['Reason']}")
        if unchanged and not changes["changed"]:
            raise refusal(f"job {job_id}: {unchanged}")

    def wait(self, wanted: int | None, seconds: float = math.inf) -> JobInfo:
        """With None, for any job."""
        book, deadline = self._book, time.monotonic() + seconds
        while True:
            job_id = book.wait(lambda: book.take(wanted), deadline)
            for info in self._reap([job_id]):
                return info

    def synchronize(self, ids: list[int], of_all: bool, seconds: float, dispose: bool) -> None:
        book, deadline = self._book, time.monotonic() + seconds
        with book.changed:
            others = [job_id for job_id in ids if job_id not in book.roots and job_id not in book.reaped]
            ids = list(book.roots) if of_all else [n for n in dict.fromkeys(ids) if n in book.roots]
        while others := self._unfinished(others):
            self.link.check_open()
            if (left := deadline - time.monotonic()) <= 0:
                raise errors.ExitTimeoutException("the time ran out before the jobs had ended")
            time.sleep(min(left, _POLL_SECONDS))
        unsettled = ids
        while unsettled:
            pending = list(unsettled)

            def are_over(pending: list[int] = pending) -> bool:
                while pending and book.is_over(pending[-1]):
                    pending.pop()
                return not pending

            book.wait(are_over, deadline)
            self._outcomes.settle(unsettled)
            with book.changed:
                unsettled = [n for n in unsettled if n in book.roots and n not in self._outcomes.known]
        for start in range(0, len(ids) if dispose else 0, BATCH):
            with book.changed:
                taken = book.take_all(ids[start : start + BATCH])
            self._reap(taken)

    def _unfinished(self, ids: list[int]) -> list[int]:
        """The ids from the first job that hasn't ended. An id that the server doesn't know is passed over."""
        for place, job_id in enumerate(ids):
            if any(record["Status"] not in FINAL for record in self._records(ids=[job_id])):
                return ids[place:]
        return []

    def _reap(self, taken: list[int]) -> list[JobInfo]:
        """Not of a job that runs again, or that another process has reaped. After a fault none is reaped."""
        book, known = self._book, self._outcomes.known
        reaped, mine = [], []
        try:
            with book.changed:
                following = [] if known.keys() >= set(taken) else book.next_free(BATCH)
            self._outcomes.settle(taken, following)
            if settled := [job_id for job_id in taken if job_id in known]:
                mine, reaped = self.link.claim(_REAPED, settled), settled
            return [known[job_id].info for job_id in mine]
        finally:
            with book.changed:
                for job_id in reaped:
                    del known[job_id]
                    self._outcomes.delivered.discard(job_id)
                    self._outcomes.submissions.pop(job_id, None)
                book.give_back(reaped, reaped=True)
                book.give_back(set(taken).difference(reaped), reaped=False)
