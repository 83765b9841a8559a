"""One batch job of the doctor's, from its submission to the removal of its files."""

import contextlib
from collections.abc import Callable
from typing import Any

from dirac_wms.agents.batch.base import BatchJob, BatchSystem, State, Status
from dirac_wms.agents.batch.errors import BatchError, Rejected
from dirac_wms.agents.doctor.patience import looks

GONE = (State.ENDED, State.MISSING)
_WITHDRAW_SECONDS = 60
# A system may leave a job out of a listing, above all just after its submission.
_ABSENCES = 3


class TrialJob:
    def __init__(self, system: BatchSystem[Any], job: BatchJob) -> None:
        self._system = system
        self._job = job
        self._may_be_alive = False
        self.batch_id = ""

    def submit(self) -> None:
        self._may_be_alive = True
        try:
            self.batch_id = self._system.submit(self._job)
        except Rejected:
            self._may_be_alive = False
            raise

    def cancel(self) -> None:
        self._system.cancel([self._job.ref(self.batch_id)])

    def await_end(
        self, seconds: float, interrupted: Callable[[], bool] = lambda: False, unless_stuck: bool = False
    ) -> Status:
        """Its last status, which is one of GONE unless the time ran out."""
        absences, status = 0, Status(State.UNKNOWN)
        for _ in looks(seconds, interrupted):
            (status,) = self._system.status([self._job.ref(self.batch_id)])
            absences = absences + 1 if status.state is State.MISSING else 0
            if status.state is State.ENDED or absences == _ABSENCES:
                self._may_be_alive = False
                break
            if unless_stuck and status.stuck:
                break
        return status

    def log(self) -> str:
        try:
            return self._system.fetch_log(self._job.ref(self.batch_id))
        except BatchError as error:
            return f"(the log can't be read: {error})"

    def withdraw(self, warn: Callable[[str], object]) -> None:
        """Leaves nothing behind, or says what it may have left."""
        try:
            if self._may_be_alive and (self.batch_id or self._find()):
                self.cancel()
                if self.await_end(_WITHDRAW_SECONDS).state not in GONE:
                    raise BatchError("it was cancelled, and is still listed")
        except BatchError as error:
            warn(f"warning: check that the batch job {self.batch_id or self._job.name} is gone: {error}")
            # Its files may hold a token, so they go even so.
            with contextlib.suppress(BatchError):
                self._system.clean([self._job.ref(self.batch_id)])
            return
        try:
            self._system.clean([self._job.ref(self.batch_id)])
        except BatchError as error:
            warn(f"warning: can't remove the files of the batch job {self._job.name}: {error}")

    def _find(self) -> str:
        """By name, after a submission that gave no clear answer."""
        for _, _ in zip(range(_ABSENCES), looks(_WITHDRAW_SECONDS), strict=False):
            if batch_id := self._system.status([self._job.ref()])[0].batch_id:
                self.batch_id = batch_id
                break
        return self.batch_id
