"""The one way to change a job: its row, its history and all the counts that follow commit together."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import StrEnum
from typing import Any, TypeVar

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Breaker, Phase, Progress
from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import FINAL, LEASED, MOVES, State
from dirac_wms.db.counters import counter, set_counter
from dirac_wms.db.database import FORCE_PRIMARY, KEYS, Database, LostRace, Transaction
from dirac_wms.db.tables import attempts, history, jobs, queues, waits
from dirac_wms.db.updates import update_each
from dirac_wms.services.common.lease_grace import LeaseGrace
from dirac_wms.services.common.metrics import Meters
from dirac_wms.services.common.notifications import Notification, Notifier
from dirac_wms.services.jobdb.counts import Bookkeeper, Movement, site_of
from dirac_wms.services.jobdb.jobs import CHANGEABLE, Job, as_row, changeable_values, decode_second
from dirac_wms.services.jobdb.open_files import log_changes
from dirac_wms.services.jobdb.parents import Step, load_progress, progress_row, roll_up, save_progress

T = TypeVar("T")

_FEW = 4
_LONG = frozenset({"changes", "learned"})
_IN_A_QUEUE = LEASED | {State.WAITING}
_SITE, _SECOND, _FIRST_CHANGEABLE = map(jobs.c.keys().index, ("site", "second_attempt", CHANGEABLE[0]))

SELECT_JOBS = sa.select(jobs).where(jobs.c.id.in_(KEYS)).with_hint(jobs, FORCE_PRIMARY, "mysql")
_LOCK_JOBS = SELECT_JOBS.order_by(jobs.c.id).with_for_update()
# `|| ''` keeps SQLite off the state's index, as the hint does for MySQL.
_UPDATE_JOBS = (
    jobs.update()
    .where(jobs.c.id.in_(KEYS), jobs.c.state.concat("") == sa.bindparam("old_state"))
    .with_hint(FORCE_PRIMARY, dialect_name="mysql")
)
_OPEN = sa.and_(attempts.c.job_id.in_(KEYS), attempts.c.closed_at.is_(None))
UPDATE_OPEN_ATTEMPTS = attempts.update().where(_OPEN).with_hint(FORCE_PRIMARY, dialect_name="mysql")
_HOLDERS = sa.select(attempts.c.holder_id).where(_OPEN)
UPDATE_OPEN_ATTEMPT = UPDATE_OPEN_ATTEMPTS.where(attempts.c.number == sa.bindparam("attempt"))
_HOLDER = _HOLDERS.where(attempts.c.number == sa.bindparam("attempt"))
_MORE_WAITING, _MORE_ACTIVE = (
    queues.c.waiting + sa.bindparam("more"),
    queues.c.active + sa.bindparam("busier"),
)
# `occupied` comes first because MySQL's assignments see the ones before them.
_COUNT_QUEUES = (
    queues.update()
    .where(queues.c.id.in_(KEYS))
    .ordered_values(
        (queues.c.occupied, _MORE_WAITING + _MORE_ACTIVE > 0),
        (queues.c.waiting, _MORE_WAITING),
        (queues.c.active, _MORE_ACTIVE),
    )
)
_DROP_WAITS = waits.delete().where(waits.c.job_id.in_(KEYS))
_SIGNAL = waits.update().where(waits.c.subject.in_(KEYS)).values(due=True)


def job_subject(job_id: int) -> str:
    """What is signalled when this job becomes final, or stops being so."""
    return f"job:{job_id}"


class Source(StrEnum):
    RECEIVER = "JobReceiver"
    OPTIMIZER = "Optimizer"
    SPLITTER = "Splitter"
    CHECKER = "DependencyCheck"
    REPLICA_MANAGER = "ReplicaManager"
    MATCH_MAKER = "MatchMaker"
    PILOT = "Pilot"
    AGENT = "Agent"
    LEASE_KEEPER = "LeaseKeeper"
    USER = "User"
    OPERATOR = "Operator"
    SUBJOBS = "Subjobs"
    JOB_MONITOR = "JobMonitor"


class Ledger:
    """Gathers one transaction's changes, and writes them in a few set-based statements, in lock order."""

    def __init__(self, tx: Transaction, failure_limit: int, bookkeeper: Bookkeeper) -> None:
        self.tx = tx
        self._bookkeeper = bookkeeper
        self._failure_limit = failure_limit
        self._last_history_id: int | None = None
        self._waits: dict[int, set[str]] = {}
        self._changed_already: set[int] = set()
        self._signals: set[str] = set()
        self.changed_files: set[str] = set()  # their folders must be signalled
        self.notification = Notification()
        # The state, queue, MinorStatus and `learned`, as read.
        self._before: dict[int, tuple[State, int, str, str | None]] = {}
        self._rows: dict[int, Any] = {}  # as read
        self._seconds: dict[int, float] = defaultdict(float)
        self._lengths: dict[int, list[float]] = defaultdict(list)
        self._locked: dict[int, Job] = {}
        self._changed: dict[int, Job] = {}
        self._added: list[Job] = []
        self._history: list[tuple[int, int, str, str, str]] = []
        self._started: list[int] = []
        self.closed: dict[tuple[Outcome, str], list[int]] = defaultdict(list)
        # Of jobs with two open attempts, so by number.
        self._started_seconds: list[tuple[int, int]] = []
        self._closed_of_two: list[tuple[int, int, Outcome, str]] = []
        self._started_parents: set[int] = set()
        self._parent_edits: dict[int, list[Callable[[Progress], None]]] = defaultdict(list)

    def lock(self, ids: Iterable[int]) -> dict[int, Job]:
        """Call it with every job that may change, in one go if possible. Parents change by `edit_parent`."""
        wanted = sorted(set(ids))
        self.adopt(self.tx.rows_in(_LOCK_JOBS, [job_id for job_id in wanted if job_id not in self._locked]))
        return {job_id: self._locked[job_id] for job_id in wanted if job_id in self._locked}

    def adopt(self, rows: Iterable[Any]) -> list[Job]:
        """Takes charge of job rows that the caller has locked. Those already changed here are left out."""
        adopted = []
        for row in rows:
            if row[0] not in self._locked:
                job = self._locked[row[0]] = Job.from_row(row)
                self._before[job.id] = (job.state, job.queue_id, job.minor_status, job.learned)
                self._rows[job.id] = row
            if row[0] not in self._changed:
                adopted.append(self._locked[row[0]])
        return adopted

    def reserve_ids(self, count: int) -> int:
        """The first of `count` consecutive job ids that are never given out again."""
        last = counter(self.tx, "job", lock=True)
        set_counter(self.tx, "job", last + count)
        return last + 1

    def add(self, job: Job, minor_status: str, source: Source) -> None:
        self._added.append(job)
        self.note(job, minor_status, source)

    def move(self, job: Job, state: State, minor_status: str, source: Source) -> None:
        """Set `queue_id` before a move to Waiting, and `due_at` with `make_due` after any move."""
        if state not in MOVES[job.state]:
            raise ValueError(f"job {job.id} can't go from {job.state} to {state}")
        if job.second_attempt and state not in LEASED:
            raise ValueError(f"job {job.id} can't go to {state} while its second attempt is open")
        if job.state is State.FAILED and job.learning.error:
            job.learning = replace(job.learning, error=None)
        job.state, job.due_at = state, None
        if state not in _IN_A_QUEUE:
            job.queue_id = 0
        if job.watching and state not in (State.READY, State.WAITING):
            self.watch(job, ())
        if state is State.RUNNING:
            self._started_parents.add(job.parent_id)
        self.note(job, minor_status, source)

    def note(self, job: Job, minor_status: str, source: Source) -> None:
        """Gives the job a new MinorStatus in the state that it has."""
        job.minor_status = minor_status
        self.remark(job, minor_status, source)

    def remark(self, job: Job, text: str, source: Source, attempt: int = 0) -> None:
        """Saves the job and adds to its history. Its MinorStatus still says why it is in its state."""
        self.save(job)
        self._history.append((job.id, attempt or job.attempts, job.state._value_, text, source._value_))

    def save(self, job: Job) -> None:
        job.updated_at = self.tx.now
        if job.id in self._before:
            self._changed[job.id] = job

    def exclude_others(self) -> int:
        """From here to the commit, no other transaction changes a job or signals. Lock jobs before this.

        So what is read afterwards and then watched can't change unnoticed. Returns the last history id.
        """
        if self._last_history_id is None:
            self._last_history_id = counter(self.tx, "history", lock=True)
        return self._last_history_id

    def watch(self, job: Job, subjects: Iterable[str]) -> None:
        """Replaces what the job waits for. It lasts until the job next leaves Ready and Waiting."""
        self._waits[job.id] = set(subjects)
        if not job.is_parent:
            job.watching = bool(self._waits[job.id])
            self.save(job)

    def check_again(self, job: Job) -> None:
        """Makes what `watch` has just listed count as changed."""
        self._changed_already.add(job.id)
        self.notification.signals = True

    def signal(self, subjects: Iterable[str]) -> None:
        self._signals.update(subjects)

    def make_due(self, job: Job, at: float) -> None:
        job.due_at = at
        self.save(job)
        self.notification.due |= at <= self.tx.now

    def start_attempt(self, job: Job) -> None:
        self._started.append(job.id)

    def start_second(self, job: Job, number: int) -> None:
        self._started_seconds.append((job.id, number))

    def close_one_of_two(self, job: Job, number: int, outcome: Outcome, message: str) -> None:
        self._closed_of_two.append((job.id, number, outcome, message))

    def close_attempt(self, job: Job, outcome: Outcome, message: str) -> None:
        """And its second attempt, if it has one."""
        if job.second_attempt and (second := job.second):
            self.close_one_of_two(job, second.number, outcome, message)
            job.second = None
        self.closed[outcome, message].append(job.id)

    def edit_parent(self, parent_id: int, edit: Callable[[Progress], None]) -> None:
        """`edit` runs at the end, when the parent may be locked. It may raise LostRace."""
        self._parent_edits[parent_id].append(edit)

    def charge(self, queue_id: int, seconds: float) -> None:
        """What a job ran for beyond the time that commits have seen it Running, which may be negative."""
        self._seconds[queue_id] += seconds

    def note_length(self, queue_id: int, seconds: float) -> None:
        self._lengths[queue_id].append(seconds)

    def movement(self) -> Movement:
        """What has happened to the grid queues so far."""
        moved = Movement(seconds=self._seconds, lengths=self._lengths)
        for job, state, queue_id, _, _, step, _ in self._steps():
            if not queue_id:
                continue
            if state is State.WAITING:
                moved.waiting[queue_id] += step
                self.notification.waiting |= step > 0
            else:
                moved.leased[queue_id, site_of(job.site if step > 0 else self._rows[job.id][_SITE])] += step
                if state is not State.QUEUED:
                    moved.running[queue_id] += step
                if text := job.second_attempt if step > 0 else self._rows[job.id][_SECOND]:
                    second = decode_second(text)
                    assert second
                    moved.leased[queue_id, site_of(second.site)] += step
                    moved.running[queue_id] += step * (second.state is not State.QUEUED)
        return moved

    def flush(self) -> None:
        self._write_jobs(self._changed.values())
        self.tx.insert_tuples(jobs, [as_row(job) for job in self._added])
        self.signal(job_subject(job.id) for job in self._added if job.state in FINAL)
        self._write_attempts()
        resorted = any(job.queue_id != self._before[job.id][1] for job in self._changed.values())
        if not (self._history or self._parent_edits or self._waits or self._signals or resorted):
            return
        last = self.exclude_others()
        moved = self.movement()
        self._bookkeeper.record(self.tx, moved, last, len(self._history))
        self._write_queues(moved)
        self._write_parents()
        self._write_waits()
        self.notification.history = bool(self._history)
        now = self.tx.now
        self.tx.insert_tuples(history, [(n, *step, now) for n, step in enumerate(self._history, last + 1)])
        set_counter(self.tx, "history", last + len(self._history))

    def _write_jobs(self, changed: Iterable[Job]) -> None:
        """Only the columns that differ, so that jobs of many queues and sites can share a statement."""
        alike: dict[tuple[State, tuple[Any, ...]], list[int]] = defaultdict(list)
        for job in changed:
            pairs = zip(
                CHANGEABLE, self._rows[job.id][_FIRST_CHANGEABLE:], changeable_values(job), strict=True
            )
            values = tuple([(name, new) for name, old, new in pairs if new != old])
            alike[self._before[job.id][0], values].append(job.id)
            if (job.state in FINAL) != (self._before[job.id][0] in FINAL):
                self._signals.add(job_subject(job.id))
                self.notification.final = True
        # Each match names its own pilot, so a batch from many pilots has few jobs that are alike.
        odd: dict[tuple[State, tuple[str, ...]], dict[int, tuple[Any, ...]]] = defaultdict(dict)
        now = self.tx.now if alike else 0.0
        for (old_state, values), ids in alike.items():
            if len(ids) <= _FEW < len(alike) and _LONG.isdisjoint(columns := dict(values, updated_at=now)):
                odd[old_state, tuple(columns)].update(dict.fromkeys(ids, tuple(columns.values())))
                continue
            columns = dict(values, updated_at=now)
            if self.tx.change_in(_UPDATE_JOBS, ids, old_state=old_state.value, **columns) != len(ids):
                raise LostRace
        for (old_state, names), rows in odd.items():
            if update_each(self.tx, jobs, names, rows, old_state.value) != len(rows):
                raise LostRace

    def _write_attempts(self) -> None:
        tx = self.tx
        # These come first, and leave each job one open attempt for the statements below.
        for job_id, number in self._started_seconds:
            tx.change_in(UPDATE_OPEN_ATTEMPT, [job_id], attempt=number, started_at=tx.now)
        for job_id, number, outcome, message in self._closed_of_two:
            self.notification.pilots.update(row[0] for row in tx.rows(_HOLDER, keys=[job_id], attempt=number))
            if not tx.change_in(
                UPDATE_OPEN_ATTEMPT, [job_id], attempt=number, **self._closing(outcome, message)
            ):
                raise LostRace
        if self._started:
            tx.change_in(UPDATE_OPEN_ATTEMPTS, self._started, started_at=tx.now)
        for (outcome, message), ids in self.closed.items():
            if outcome is Outcome.STOPPED:
                self.notification.pilots.update(row.holder_id for row in tx.rows_in(_HOLDERS, ids))
            if tx.change_in(UPDATE_OPEN_ATTEMPTS, ids, **self._closing(outcome, message)) != len(ids):
                raise LostRace
        for job_id, _, outcome, message in self._closed_of_two:
            self.closed[outcome, message].append(job_id)  # for the meters

    def _closing(self, outcome: Outcome, message: str) -> dict[str, Any]:
        return {"holder_id": None, "closed_at": self.tx.now, "outcome": outcome.value, "message": message}

    def _steps(self) -> Iterable[Step]:
        for job in self._changed.values():
            before = self._before[job.id]
            yield Step(job, *before, -1, before[0])
            yield Step(job, job.state, job.queue_id, job.minor_status, job.learned, 1, before[0])
        for job in self._added:
            yield Step(job, job.state, job.queue_id, job.minor_status, job.learned, 1, State.READY)

    def _write_queues(self, moved: Movement) -> None:
        waiting, active = moved.waiting, Counter[int]()
        for (queue_id, _), more in moved.leased.items():
            active[queue_id] += more
        alike = defaultdict(list)
        for queue_id in waiting.keys() | active.keys():
            alike[waiting[queue_id], active[queue_id]].append(queue_id)
        alike.pop((0, 0), None)
        for (more, busier), ids in alike.items():
            self.notification.capacity |= more < 0 and not busier
            self.tx.change_in(_COUNT_QUEUES, ids, more=more, busier=busier)

    def _write_parents(self) -> None:
        steps: dict[int, list[Step]] = defaultdict(list)
        for step in self._steps():
            if step.job.parent_id:
                steps[step.job.parent_id].append(step)
        ids = sorted(steps.keys() | self._parent_edits.keys())
        if not ids:
            return
        self._changed = {}
        parents = self.lock(ids)
        loaded = load_progress(self.tx, ids)
        as_read = [(progress_row(progress), progress) for progress in loaded.values()]
        for parent_id, progress in loaded.items():
            parent = parents[parent_id]
            for edit in self._parent_edits.get(parent_id, ()):
                edit(progress)
            started = parent_id in self._started_parents
            state, minor_status = roll_up(
                self.tx, parent, progress, steps[parent_id], started, self._failure_limit
            )
            self.notification.growing |= progress.phase is Phase.OPEN and parent_id in self._parent_edits
            self.notification.tripped |= progress.breaker is Breaker.TRIPPED
            self.notification.splitting |= progress.phase is Phase.CHECK or (
                progress.is_splitting and parent.state in FINAL
            )
            if (state, minor_status) != (parent.state, parent.minor_status):
                parent.state = state
                self.note(parent, minor_status, Source.SUBJOBS)
        save_progress(self.tx, as_read)
        self._write_jobs(self._changed.values())

    def _write_waits(self) -> None:
        tx = self.tx
        tx.change_in(_DROP_WAITS, list(self._waits))
        rows = [
            {"subject": subject, "job_id": job_id, "due": job_id in self._changed_already}
            for job_id, new in self._waits.items()
            for subject in new
        ]
        tx.insert(waits, rows)
        if tx.change_in(_SIGNAL, list(self._signals)):
            self.notification.signals = True
            if self.changed_files:
                log_changes(tx, self.changed_files)


class JobDb:
    """The database, with the notifications that follow its commits."""

    def __init__(self, database: Database, notifier: Notifier, failure_limit: int) -> None:
        self._failure_limit = failure_limit
        self.bookkeeper = Bookkeeper(24 * 3600)
        self.is_mysql = database.engine.dialect.name == "mysql"
        self.read = database.read
        self.write = database.write
        self.notifier = notifier
        self.meters = Meters()
        self.delays = LeaseGrace()

    def change(self, work: Callable[[Ledger], T]) -> T:
        def transact(tx: Transaction) -> tuple[T, Ledger]:
            ledger = Ledger(tx, self._failure_limit, self.bookkeeper)
            result = work(ledger)
            ledger.flush()
            return result, ledger

        result, ledger = self.write(transact)
        self.meters.count_attempts(ledger.closed)
        self.notifier.publish(ledger.notification)
        return result
