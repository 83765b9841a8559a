"""A session's jobs that haven't been reaped, and which of them have ended."""

import itertools
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from dirac_wms.core.errors import Unavailable
from dirac_wms.core.states import FINAL
from dirac_wms.drmaa.errors import ExitTimeoutException, InvalidJobException
from dirac_wms.drmaa.link import PATIENCE_SECONDS, Link

T = TypeVar("T")

_HOLD_SECONDS = 30.0
_SHORT_HOLD_SECONDS = 0.1


class Book:
    """It has no thread of its own. One of those that wait follows the session's events for all.

    Only `wait` takes the lock, which is `changed`. The other methods are for those who hold it.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._cursor = link.call("getJobEvents", subjobs=False)["cursor"]
        self.roots: dict[int, int] = {}  # by job, its parent or else itself
        self.ended: dict[int, int] = {}  # each with a number that changes if it ends again
        self.reaped: set[int] = set()
        self.unmade: set[int] = set()  # subjobs whose parent ended before they were made
        self._free: OrderedDict[int, None] = OrderedDict()  # those that have ended, and no thread is reaping
        self._taken: set[int] = set()
        self._subjobs: dict[int, range] = {}
        self._newest: dict[int, int] = {}  # by parent, the last subjob that is known to have been made
        self._early: set[int] = set()  # they ended before the answer to their submission came
        self._numbers = itertools.count()
        self._outage = math.inf  # when the first of the latest run of failed calls began
        self.start_afresh()

    def start_afresh(self) -> None:
        """Also in a forked child, which has none of the other threads."""
        self.changed = threading.Condition()
        self._is_followed = False
        self.submitting = 0  # how many threads are

    def add(self, root_id: int, ids: range) -> None:
        self.roots.update((job_id, root_id) for job_id in ids if job_id not in self.reaped)
        if root_id not in ids:
            self._subjobs[root_id] = ids
        for job_id in (*ids, root_id):
            if job_id in self._early:
                self._early.remove(job_id)
                self._end(job_id)

    def hear(self, records: Iterable[Mapping[str, Any]]) -> None:
        """Of events or of jobs, with a parent's end after its subjobs'."""
        for record in records:
            if parent_id := record.get("ParentID"):
                self._newest[parent_id] = max(record["JobID"], self._newest.get(parent_id, 0))
            if record["Status"] in FINAL:
                self._end(record["JobID"])
        self.changed.notify_all()

    def _end(self, job_id: int) -> None:
        if job_id in self.roots:
            self.ended[job_id] = next(self._numbers)
            if job_id not in self._taken:
                self._free[job_id] = None
        elif job_id in self._subjobs:
            for subjob_id in self._subjobs[job_id]:
                if subjob_id > self._newest.get(job_id, 0) and subjob_id in self.roots:
                    self.unmade.add(subjob_id)
                    self._end(subjob_id)
        elif job_id not in self.reaped:
            self._early.add(job_id)

    def revive(self, job_id: int, number: int | None) -> None:
        """It was rescheduled. `number` is what `ended` had for it before that was seen."""
        if job_id in self.ended and self.ended[job_id] == number:
            del self.ended[job_id]
            self._free.pop(job_id, None)

    def is_made(self, job_id: int) -> bool:
        root_id = self.roots.get(job_id, job_id)
        return root_id == job_id or job_id in self.ended or job_id <= self._newest.get(root_id, 0)

    def is_over(self, job_id: int) -> bool:
        return job_id in self.ended or job_id not in self.roots

    def take(self, job_id: int | None) -> int | None:
        """That job or any, for this thread alone to reap. None until it has ended."""
        if job_id is None:
            if len(self.roots) == len(self._taken):
                raise InvalidJobException("the session has no job that is still to be reaped")
            job_id = next(iter(self._free), 0)
        elif job_id not in self.roots or job_id in self._taken:
            raise self.unknown(job_id)
        if job_id not in self._free:
            return None
        del self._free[job_id]
        self._taken.add(job_id)
        return job_id

    def take_all(self, ids: Iterable[int]) -> list[int]:
        """Those that have ended, and that no other thread has."""
        return [job_id for job_id in ids if job_id in self._free and self.take(job_id)]

    def next_free(self, count: int) -> list[int]:
        return list(itertools.islice(self._free, count))

    def give_back(self, ids: Iterable[int], reaped: bool) -> None:
        for job_id in ids:
            self._taken.discard(job_id)
            if reaped:
                self.reaped.add(job_id)
                self.unmade.discard(job_id)
                del self.roots[job_id]
                self.ended.pop(job_id, None)
            elif job_id in self.ended:
                self._free[job_id] = None
        self.changed.notify_all()

    def unknown(self, job_id: int) -> InvalidJobException:
        cause = (
            "has been reaped"
            if job_id in self.reaped or job_id in self._taken
            else "is not one of this session's"
        )
        return InvalidJobException(f"job {job_id} {cause}")

    def wait(self, look: Callable[[], T | None], deadline: float) -> T:
        """The first true value of `look`, which runs under the lock. The deadline is monotonic."""
        is_current = False
        while True:
            with self.changed:
                self._link.check_open()
                if found := look():
                    return found
                left = deadline - time.monotonic()
                if left <= 0 and (is_current or self._is_followed):
                    raise ExitTimeoutException("the time ran out before the jobs had ended")
                if self._is_followed:
                    self.changed.wait(min(left, _HOLD_SECONDS))
                    continue
                self._is_followed = True
                # No event will tell this thread when a job that has ended already is added.
                longest = _SHORT_HOLD_SECONDS if self.submitting and self._early else _HOLD_SECONDS
            is_current = self._follow(max(0.0, min(left, longest)), deadline)

    def _follow(self, seconds: float, deadline: float) -> bool:
        """Reads one page of events, and says whether that was all that can be known for now."""
        page, began = None, time.monotonic()
        try:
            topic = {"group": self._link.group, "owner": self._link.owner, "cursor": self._cursor}
            page = self._link.held_call(
                "getJobEvents", seconds, None if deadline == math.inf else deadline, **topic
            )
            self._outage = math.inf
            return not page["more"]
        except Unavailable:
            # A program that polls with a short time-out gets the same patience as one that blocks.
            now, self._outage = time.monotonic(), min(self._outage, began)
            if deadline == math.inf or now - self._outage >= PATIENCE_SECONDS:
                raise
            time.sleep(max(0.0, min(deadline - now, _SHORT_HOLD_SECONDS)))
            return True
        finally:
            with self.changed:
                self._is_followed = False
                self.hear(page["events"] if page else ())
                self._cursor = page["cursor"] if page else self._cursor
