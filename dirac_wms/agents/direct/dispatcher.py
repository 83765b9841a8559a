"""Deals with the batch system for a CE in direct mode: one batch job for each attempt, and never two."""

import logging
import math
import shlex
import time
from typing import Any

from dirac_wms.agents import pilot_job
from dirac_wms.agents.backoff import Backoff
from dirac_wms.agents.batch.base import LOG_NAME, BatchJob, BatchSystem, Load, State, Status
from dirac_wms.agents.batch.errors import BatchError, Rejected
from dirac_wms.agents.batch.throttle import Rate, Room, queue_room
from dirac_wms.agents.batch.tracker import Tracker
from dirac_wms.agents.bundle import PYTHON_FLAGS
from dirac_wms.agents.direct.board import Board, Entry
from dirac_wms.agents.direct.folder import Tampered
from dirac_wms.agents.direct.reports import blank, ending
from dirac_wms.pilot import spool

log = logging.getLogger(__name__)

_FIRST_LOOK_SECONDS = 2.0
# Jobs that wait here could be running at another site.
_MOST_UNSENT = 16
# Beyond a job's WallTime, for the set-up script and for copying from and to the spool.
_MARGIN_SECONDS = 600
_LOG_TAIL_BYTES = 4096
_LOGS_IN_A_PASS = 20


class Dispatcher:
    """`work` is for one thread. The other methods are for any, and never wait for the batch system."""

    def __init__(self, board: Board, system: BatchSystem[Any]) -> None:
        self.longest_seconds = system.settings.lifetime_seconds  # 0 is no limit
        self._board = board
        self._system = system
        self._settings = system.settings
        self._tracker = Tracker(system, time.monotonic)
        self._rate = Rate(system.settings, time.monotonic)
        self._backoff = Backoff(time.monotonic)
        self._failure = ""
        self._trial: Entry | None = None
        self._fault = "It hasn't answered yet"
        self._load = Load(0, 0)
        self._knows_limit = bool(self.longest_seconds)
        self._looked_at = self._measured_at = -math.inf
        self._look_seconds = self._settings.poll_seconds
        for entry in board.entries():
            if entry.record.sent:
                self._tracker.add(entry.ref, State.UNKNOWN)
                self._announce(entry)

    def room(self) -> Room:
        settings, load = self._settings, self._load
        if self._fault:
            return Room(0, self._fault)
        if self._backoff.pause_seconds:
            return Room(0, f"It is paused because a job failed to start: {self._failure}")
        entries = self._board.entries()
        unsent = sum(not (each.record.sent or each.ended) for each in entries)
        sent = [each for each in entries if each.is_in_batch]
        queued = unsent + sum(each.queued and not (each.progress or each.ended) for each in sent)
        rate = self._rate.room()
        limits = [
            queue_room(Load(load.queued + unsent, load.total_cpus), settings.max_queued_ratio),
            Room(settings.max_pilots - unsent - len(sent), "It has as many jobs as max_pilots allows"),
            Room(settings.max_queued_pilots - queued, "It has as many queued as max_queued_pilots allows"),
            Room(rate.jobs - unsent, rate.reason),
            Room(_MOST_UNSENT - unsent, "It is busy submitting"),
        ]
        if self._backoff.failures:
            on_trial = unsent + bool(self._trial and not self._trial.ended)
            limits.insert(0, Room(1 - on_trial, f"It is trying one job after a failure: {self._failure}"))
        tightest = min(limits, key=lambda limit: max(0, limit.jobs))
        return Room(max(0, tightest.jobs), tightest.reason)

    def note_failure(self, cause: str) -> None:
        """Failures during a pause share its cause, and don't lengthen it."""
        with self._board.lock:
            if not self._backoff.pause_seconds:
                self._failure, self._trial = cause, None
                log.warning("%s: pausing %.0f s: %s", self._settings.name, self._backoff.fail(), cause)

    def work(self) -> float:
        """One pass. Returns the time until the next is due."""
        if time.monotonic() >= self._looked_at + self._look_seconds:
            try:
                self._look()
            finally:
                self._looked_at = time.monotonic()
                self._look_seconds = min(2 * self._look_seconds, self._settings.poll_seconds)
        with self._board.lock:
            if self._trial and self._trial.progress:
                self._backoff.reset()
                self._trial = None
        for entry in self._board.entries():
            if entry.staged and not entry.record.sent and not self._board.closing:
                self._submit(entry)
        self._cancel()
        self._clear()
        return self._looked_at + self._look_seconds - time.monotonic()

    def _submit(self, entry: Entry) -> None:
        record = entry.record
        with self._board.lock:
            if entry.ended:
                return
            if self._backoff.pause_seconds:
                self._board.post(entry, ending(record.job, "returned", self._failure))
                return
            record.sent = True
            try:
                self._board.save(entry)
            except OSError as error:
                self._hand_back(entry, f"The agent could not record the job: {error.strerror}")
                return
            self._trial = entry if self._backoff.failures else None
        self._rate.spend()
        try:
            batch_id = self._system.submit(self._batch_job(entry))
        except Rejected as error:
            self._hand_back(entry, f"The batch system refused the job: {error}")
            return
        except Exception as error:
            self.note_failure(f"Will look for job {entry.id[0]} as {record.name}: {error}")
        else:
            log.info("%s: submitted job %d as %s", self._settings.name, entry.id[0], batch_id)
            self._identify(entry, batch_id)
        self._tracker.add(entry.ref)
        self._load = Load(self._load.queued + 1, self._load.total_cpus)
        # Jobs often start at once, and that makes room for more.
        self._look_seconds = min(_FIRST_LOOK_SECONDS, self._settings.poll_seconds)

    def _hand_back(self, entry: Entry, cause: str) -> None:
        with self._board.lock:
            self.note_failure(cause)
            entry.record.sent = False
            self._board.try_to_save(entry)
            self._board.post(entry, ending(entry.record.job, "returned", cause))

    def _batch_job(self, entry: Entry) -> BatchJob:
        job, folder = entry.record.job, entry.folder
        words = shlex.join([*PYTHON_FLAGS, str(folder.path / spool.ZIPAPP), "--spool", str(folder.path)])
        if wall := job.get("wall_seconds"):
            seconds = wall + _MARGIN_SECONDS
        else:
            usual = self._settings.lifetime_seconds or pilot_job.DEFAULT_WALL_SECONDS
            seconds = max(usual, 2 * job.get("expected_seconds", 0))
        return BatchJob(
            name=entry.record.name,
            folder=folder.out,
            body="\n".join([*pilot_job.preamble(self._system), f'exec "$python" {words}']),
            cores=job["cores"],
            memory_mb=job.get("memory_mb", 0),
            disk_mb=job.get("disk_mb", 0),
            gpus=job.get("gpus", 0),
            seconds=min(seconds, self.longest_seconds or seconds),
            node_groups=tuple(job.get("node_groups", ())),
            unix_account=entry.record.account,
        )

    def _identify(self, entry: Entry, batch_id: str) -> None:
        with self._board.lock:
            entry.record.batch_id = batch_id
            self._board.try_to_save(entry)
            self._announce(entry)

    def _announce(self, entry: Entry) -> None:
        if entry.record.batch_id:
            self._board.post(entry, {**blank(entry.record.job), "event": "submitted"})

    def _cancel(self) -> None:
        now = time.monotonic()
        due = [
            each
            for each in self._board.entries()
            if each.record.stopping and each.is_in_batch and each.record.batch_id and each.cancel_at <= now
        ]
        if not due:
            return
        again_at = math.inf
        try:
            self._system.cancel([each.ref for each in due])
        except BatchError as error:
            log.warning("%s: will try again to cancel %d jobs: %s", self._settings.name, len(due), error)
            again_at = time.monotonic() + self._settings.poll_seconds
        for each in due:
            each.cancel_at = again_at

    def _clear(self) -> None:
        entries = self._board.entries()
        done = [each for each in entries if each.record.told and not (each.is_in_batch or each.courier)]
        if sent := [each.ref for each in done if each.record.sent]:
            try:
                self._system.clean(sent)
            except BatchError as error:
                log.warning(
                    "%s: can't remove the files of %d jobs: %s", self._settings.name, len(sent), error
                )
        for each in done:
            self._board.remove(each)

    def _look(self) -> None:
        entries, logs = {each.record.name: each for each in self._board.entries()}, 0
        for ref, status in self._tracker.refresh():
            entry = entries[ref.name]
            if ref.batch_id != entry.record.batch_id:
                self._identify(entry, ref.batch_id)
            entry.queued = status.state is not State.RUNNING
            if status.state in (State.ENDED, State.MISSING):
                logs += not entry.ended
                words = "" if entry.ended or logs > _LOGS_IN_A_PASS else self._last_words(entry)
                entry.epitaph = _epitaph(status) + (f": {words}" if words else "")
                entry.gone_at = time.monotonic()
        self._measure()

    def _measure(self) -> None:
        # A reading matters only when it may be what keeps jobs back.
        is_full = not queue_room(self._load, self._settings.max_queued_ratio).jobs
        if is_full or self._fault or time.monotonic() >= self._measured_at + self._settings.poll_seconds:
            try:
                if not self._knows_limit:
                    self.longest_seconds, self._knows_limit = self._system.longest_seconds(), True
                self._load, self._measured_at = self._system.load(), time.monotonic()
            except BatchError as error:
                if error.message != self._fault and not self._board.closing:
                    log.warning("%s: not available: %s", self._settings.name, error)
                self._fault = error.message
                return
        self._fault = self._tracker.fault

    def _last_words(self, entry: Entry) -> str:
        try:
            if entry.record.account:
                # As that account, which may be the only one that can read it.
                text = self._system.fetch_log(entry.ref)
            else:
                tail = entry.folder.read(LOG_NAME, _LOG_TAIL_BYTES, tail=True)
                text = (tail or b"").decode(errors="replace")
        except (BatchError, Tampered, OSError):
            return ""
        return text.strip().rpartition("\n")[2][:300]


def _epitaph(status: Status) -> str:
    if status.state is State.MISSING:
        return "The batch job vanished with no report"
    code = "" if status.exit_code is None else f", exit code {status.exit_code}"
    return f"The batch job ended with no report ({status.reason[:100] or 'no reason given'}{code})"
