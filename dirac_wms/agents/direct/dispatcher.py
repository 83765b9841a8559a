"""Deals with the batch system for a CE in direct mode: one batch job for each attempt, and never two."""

import contextlib
import logging
import math
import time
from typing import Any

from dirac_wms.agents import pilot_job
from dirac_wms.agents.backoff import Backoff
from dirac_wms.agents.batch import stuck
from dirac_wms.agents.batch.base import LOG_NAME, BatchJob, BatchSystem, Load, State, Status
from dirac_wms.agents.batch.errors import BatchError, Rejected
from dirac_wms.agents.batch.largest_node import LargestNode
from dirac_wms.agents.batch.throttle import QueueRoom, Rate, queue_room
from dirac_wms.agents.batch.tracker import CYCLES_TO_CANCEL_AGAIN, Tracker
from dirac_wms.agents.batch.wall_limit import WallLimit
from dirac_wms.agents.direct import liveness
from dirac_wms.agents.direct.attempts import DirectAttempts, Entry
from dirac_wms.agents.direct.folder import Tampered
from dirac_wms.agents.direct.refusals import Refusals
from dirac_wms.agents.direct.reports import blank, ending, plain, refusal
from dirac_wms.core.pilot_sizes import DEFAULT_WALL_SECONDS, Size, wall_within
from dirac_wms.pilot.common import spool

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

    def __init__(self, board: DirectAttempts, system: BatchSystem[Any]) -> None:
        self.refusals = Refusals(time.monotonic)
        self.largest_node = LargestNode(system, time.monotonic)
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
        self._limit = WallLimit(system, time.monotonic)
        self._looked_at = self._measured_at = -math.inf
        self._look_seconds = self._settings.poll_seconds
        for entry in board.entries():
            if entry.record.sent:
                self._tracker.add(entry.ref, State.UNKNOWN)
                self._announce(entry)

    @property
    def longest_seconds(self) -> int:
        """0 is no limit."""
        return self._limit.seconds

    def room(self) -> QueueRoom:
        settings, load = self._settings, self._load
        if self._fault:
            return QueueRoom(0, self._fault)
        if self._backoff.pause_seconds:
            return QueueRoom(0, f"It is paused because a job failed to start: {self._failure}")
        entries = self._board.entries()
        unsent = sum(not (each.record.sent or each.ended) for each in entries)
        sent = [each for each in entries if each.is_in_batch]
        queued = unsent + sum(each.queued and not (each.progress or each.ended) for each in sent)
        rate = self._rate.room()
        # Where the agent's account can't see them, its own count of the jobs that wait is the better one.
        waiting = max(load.queued + unsent, queued if self._system.hides_jobs else 0)
        limits = [
            queue_room(Load(waiting, load.total_cpus), settings.max_queued_ratio),
            QueueRoom(settings.max_pilots - unsent - len(sent), "It has as many jobs as max_pilots allows"),
            QueueRoom(
                settings.max_queued_pilots - queued, "It has as many queued as max_queued_pilots allows"
            ),
            QueueRoom(rate.jobs - unsent, rate.reason),
            QueueRoom(_MOST_UNSENT - unsent, "It is busy submitting"),
        ]
        if self._backoff.failures:
            on_trial = unsent + bool(self._trial and not self._trial.ended)
            limits.insert(
                0, QueueRoom(1 - on_trial, f"It is trying one job after a failure: {self._failure}")
            )
        tightest = min(limits, key=lambda limit: max(0, limit.jobs))
        return QueueRoom(max(0, tightest.jobs), tightest.reason)

    def note_failure(self, cause: str) -> float:
        """Returns the pause that is left. Failures during one share its cause, and don't lengthen it."""
        with self._board.lock:
            if not self._backoff.pause_seconds:
                self._failure, self._trial = cause, None
                log.warning("%s: pausing %.0f s: %s", self._settings.name, self._backoff.fail(), cause)
            return self._backoff.pause_seconds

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
            if words := self.refusals.words_on(record.job):
                # It was sent before the server heard.
                cause = f"The batch system has just refused such a job: {words}"
                self._board.post(entry, refusal(record.job, cause, 0))
                return
            record.sent = True
            try:
                self._board.save(entry)
            except OSError as error:
                cause = f"The agent could not record the job: {error.strerror}"
                self._hand_back(entry, cause, self.note_failure(cause))
                return
            self._trial = entry if self._backoff.failures else None
        self._rate.spend()
        try:
            batch_id = self._system.submit(self._batch_job(entry))
        except Rejected as error:
            self._limit.note_objection(error.message)
            cause, pause = (
                f"The batch system refused the job: {error}",
                self.refusals.add(record.job, plain(str(error))),
            )
            log.warning(
                "%s: no jobs like %d for %.0f s: %s",
                self._settings.name,
                entry.id[0],
                pause,
                error,
                extra=entry.log_fields,
            )
            self._hand_back(entry, cause, self.note_failure(cause) if self.refusals.are_many else 0)
            return
        except Exception as error:
            self.note_failure(f"Will look for job {entry.id[0]} as {record.name}: {error}")
        else:
            log.info(
                "%s: submitted job %d as %s",
                self._settings.name,
                entry.id[0],
                batch_id,
                extra=entry.log_fields,
            )
            self.refusals.forget(record.job)
            self._identify(entry, batch_id)
        self._tracker.add(entry.ref)
        self._load = Load(self._load.queued + 1, self._load.total_cpus)
        # Jobs often start at once, and that makes room for more.
        self._look_seconds = min(_FIRST_LOOK_SECONDS, self._settings.poll_seconds)

    def _hand_back(self, entry: Entry, cause: str, pause_seconds: float) -> None:
        with self._board.lock:
            entry.record.sent = False
            self._board.try_to_save(entry)
            self._board.post(entry, refusal(entry.record.job, cause, pause_seconds))

    def _batch_job(self, entry: Entry) -> BatchJob:
        job, folder = entry.record.job, entry.folder
        if wall := job.get("wall_seconds"):
            seconds = wall + _MARGIN_SECONDS
        else:
            usual = self._settings.lifetime_seconds or DEFAULT_WALL_SECONDS
            size = Size(job["cores"], job.get("memory_mb", 0), job.get("disk_mb", 0), job.get("gpus", 0))
            wanted = max(usual, 2 * job.get("expected_seconds", 0))
            seconds = wall_within(self._limit.resource_minutes, size, wanted)
        return BatchJob(
            name=entry.record.name,
            folder=folder.out,
            body=pilot_job.direct_body(self._system, folder.path),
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
            report = blank(entry.record.job)
            self._board.post(entry, {**report, "event": "submitted", "message": plain(entry.obstacle)})

    def _cancel(self) -> None:
        now = time.monotonic()
        due = [
            each
            for each in self._board.entries()
            if each.record.stopping and each.is_in_batch and each.record.batch_id and each.cancel_at <= now
        ]
        cycles = CYCLES_TO_CANCEL_AGAIN if self._try_to_cancel(due) else 1
        for each in due:
            each.cancel_at = time.monotonic() + cycles * self._settings.poll_seconds

    def _try_to_cancel(self, due: list[Entry]) -> bool:
        try:
            if due:
                self._system.cancel([each.ref for each in due])
        except BatchError as error:
            log.warning("%s: will try again to cancel %d jobs: %s", self._settings.name, len(due), error)
            return False
        return True

    def _clear(self) -> None:
        entries = self._board.entries()
        done = [each for each in entries if each.record.told and not (each.is_in_batch or each.server_files)]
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
        entries = {each.record.name: each for each in self._board.entries()}
        over: list[tuple[Entry, Status]] = []
        vanished: list[Entry] = []
        self._tracker.note_started(name for name, each in entries.items() if each.progress)
        for ref, status in self._tracker.refresh():
            entry = entries[ref.name]
            if ref.batch_id != entry.record.batch_id:
                self._identify(entry, ref.batch_id)
            entry.queued = status.state is not State.RUNNING
            if status.state is State.ENDED:
                over.append((entry, status))
            elif status.state is State.MISSING and liveness.is_beating(entry, time.monotonic()):
                entry.queued = False
                self._tracker.add(entry.ref, State.RUNNING)
            elif status.state is State.MISSING:
                vanished.append(entry)
        if self._make_sure(vanished):
            over += [(each, Status(State.MISSING)) for each in vanished]
        else:
            for each in vanished:
                self._tracker.add(each.ref)
        logs = 0
        for entry, status in over:
            logs += not entry.ended
            words = "" if entry.ended or logs > _LOGS_IN_A_PASS else self._last_words(entry)
            entry.epitaph = liveness.epitaph(status) + (f": {words}" if words else "")
            entry.gone_at = time.monotonic()
        if not self._tracker.fault:
            self._review_queue()
        self._measure()

    def _review_queue(self) -> None:
        """Shows why jobs are stuck in the queue, and hands back those that stay so."""
        waiting = [
            each
            for each in self._board.entries()
            if each.is_in_batch and each.queued and each.record.batch_id
            if not (each.progress or each.ended or each.server_files or each.record.stopping)
        ]
        seen, now = self._tracker.last_seen(), time.monotonic()
        for entry in waiting:
            obstacle = stuck.obstacle(seen.get(entry.record.name, Status(State.QUEUED)))
            entry.stuck_at = (
                min(entry.stuck_at, now)
                if obstacle and not liveness.is_beating(entry, time.monotonic())
                else math.inf
            )
            if obstacle != entry.obstacle:
                entry.obstacle = obstacle
                self._limit.note_objection(obstacle)
                self._announce(entry)
        overdue = [each for each in waiting if now >= each.stuck_at + stuck.STUCK_SECONDS]
        if self._make_sure(overdue):
            for entry in overdue:
                cause = f"The batch system did not start the job: {entry.obstacle}"
                with self._board.lock:
                    entry.record.stopping = True
                    entry.cancel_at = now + CYCLES_TO_CANCEL_AGAIN * self._settings.poll_seconds
                    self._board.try_to_save(entry)
                    self._board.post(entry, refusal(entry.record.job, cause, self.note_failure(cause)))

    def _make_sure(self, given_up: list[Entry]) -> bool:
        """Whatever a listing said, these may be alive, and must not go on beside their next attempts."""
        # The others have left their last report.
        doubtful = [
            each for each in given_up if each.record.stopping or not (each.ended or each.server_files)
        ]
        for each in doubtful:
            with contextlib.suppress(OSError):
                each.folder.put(spool.STOP, b"")
        return self._try_to_cancel([each for each in doubtful if each.record.batch_id])

    def _measure(self) -> None:
        # A reading matters only when it may be what keeps jobs back.
        is_full = not queue_room(self._load, self._settings.max_queued_ratio).jobs
        if is_full or self._fault or time.monotonic() >= self._measured_at + self._settings.poll_seconds:
            try:
                self._limit.refresh()
                self._load, self._measured_at = self._system.load(), time.monotonic()
                self.largest_node.refresh()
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
