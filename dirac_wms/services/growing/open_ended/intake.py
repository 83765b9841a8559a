"""The File Intake: gives each open-ended campaign a pass when its files have changed or a group is due."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Intent, Phase
from dirac_wms.core.pacing import Pacer
from dirac_wms.db.counters import counter
from dirac_wms.db.database import CHUNK_ROWS, KEYS, Database, Transaction
from dirac_wms.db.tables import jobs, progress, waits
from dirac_wms.db.tables.intake_tables import file_changes, intake_files, intakes
from dirac_wms.services.common.steps import Steps, in_slices
from dirac_wms.services.data.input_patterns.patterns import Patterns
from dirac_wms.services.growing.growth import Growth
from dirac_wms.services.growing.open_ended.campaign import CampaignPass
from dirac_wms.services.growing.open_ended.matches import Matches
from dirac_wms.services.growing.open_ended.rows import IntakeRows, Overtaken
from dirac_wms.services.jobdb.descriptions import PARSING_POLL_SECONDS, Descriptions, NotParsed
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger
from dirac_wms.services.jobdb.open_files import IS_TAKING
from dirac_wms.services.jobdb.parents import load_progress

_PARENTS_A_PASS = 16
_LISTENS = sa.exists().where(waits.c.job_id == progress.c.job_id)
_HAS_NEWS = _LISTENS.where(waits.c.due == sa.true()) | (intakes.c.is_busy == sa.true())
_IS_KILLED = progress.c.intent == Intent.KILL.value
_IS_DUE = (
    (intakes.c.due_at <= sa.bindparam("now"))
    & (progress.c.intent == Intent.RUN.value)
    & (progress.c.created == progress.c.total)
)
_WITH_INTAKES = progress.outerjoin(intakes, intakes.c.job_id == progress.c.job_id)
_OWNER = sa.select(jobs.c.owner).where(jobs.c.id == progress.c.job_id).scalar_subquery()
_WANTING = (
    sa.select(progress.c.job_id, _OWNER, _IS_KILLED)
    .select_from(_WITH_INTAKES)
    .where(IS_TAKING, (_IS_KILLED & _LISTENS) | (~_IS_KILLED & (~_LISTENS | _HAS_NEWS | _IS_DUE)))
    .order_by(progress.c.job_id)
)
# A change that concerns any other campaign would have marked what it watches.
_OLDEST_UNREAD = (
    sa.select(sa.func.min(intakes.c.last_change))
    .select_from(_WITH_INTAKES)
    .where(IS_TAKING, _LISTENS, _HAS_NEWS)
)
_FIRST_CHANGE = sa.select(sa.func.min(file_changes.c.id))
_IS_CLOSED = progress.c.phase.in_([Phase.SPLITTING.value, Phase.SPLIT.value, Phase.CUT_SHORT.value])
_OVER = (
    sa.select(intakes.c.job_id)
    .outerjoin(progress, progress.c.job_id == intakes.c.job_id)
    .where(progress.c.job_id.is_(None) | _IS_CLOSED)
    .limit(1)
)


class FileIntake:
    def __init__(
        self, db: JobDb, archive: Database, descriptions: Descriptions, patterns: Patterns, pacer: Pacer
    ) -> None:
        self._db = db
        self._archive = archive
        self._descriptions = descriptions
        self._patterns = patterns
        self._pacer = pacer
        self._growth = Growth(db, descriptions)
        self._passes: dict[int, Iterator[None]] = {}  # that are under way, by parent
        self._last: dict[str, int] = {}  # by owner, the parent that had the last step

    def run_once(self) -> bool | float:
        """Takes a step for a few of every owner's campaigns. Says whether there is more, or when."""
        lines = defaultdict(list)
        for parent_id, owner, is_killed in self._db.read(lambda tx: tx.rows(_WANTING, now=tx.now)):
            if is_killed:
                self._db.change(lambda ledger: _stop_listening(ledger, parent_id))  # noqa: B023
            else:
                lines[owner].append(parent_id)
        self._passes = {n: self._passes[n] for line in lines.values() for n in line if n in self._passes}
        self._last = {owner: self._last.get(owner, 0) for owner in lines}
        advanced, failure, delays = False, None, []
        for owner, line in lines.items():
            line.sort(key=self._last[owner].__ge__)
            for parent_id in line[:_PARENTS_A_PASS]:
                if delay := self._pacer.delay(owner):
                    delays.append(delay)
                    break
                self._last[owner] = parent_id
                try:
                    with self._pacer.charging(owner):
                        self._step(parent_id)
                    advanced = True
                except NotParsed:
                    delays.append(PARSING_POLL_SECONDS)
                except Exception as error:
                    failure = error  # the other campaigns still go on
        if failure and not advanced and not delays:
            raise failure
        return advanced or min(delays, default=False)

    def _step(self, parent_id: int) -> None:
        steps = self._passes.pop(parent_id, None) or in_slices(self._pass(parent_id))
        if next(steps, True) is None:
            self._passes[parent_id] = steps

    def _pass(self, parent_id: int) -> Steps[None]:
        db = self._db
        if not (row := db.read(lambda tx: tx.row(SELECT_JOBS, keys=[parent_id]))):
            return
        submission = self._descriptions.get(parent_id)
        matches = yield from Matches.of(db.read, Job.from_row(row), submission)
        services = db, self._archive.read, self._descriptions, self._patterns, self._growth
        with contextlib.suppress(Overtaken):
            yield from CampaignPass(*services, submission, matches, IntakeRows(db, parent_id)).steps()

    def sweep(self) -> bool:
        """A background duty: deletes the changes that all have read, and the rows of past campaigns."""
        if not self._db.read(lambda tx: tx.scalar(_FIRST_CHANGE) or tx.scalar(_OVER)):
            return False

        def sweep(ledger: Ledger) -> bool:
            ledger.exclude_others()
            return _drop_changes(ledger.tx) or _drop_files(ledger.tx)

        return self._db.change(sweep)


def _stop_listening(ledger: Ledger, parent_id: int) -> None:
    """If it is rescheduled, it scans the catalogue again."""
    ledger.exclude_others()
    parent = load_progress(ledger.tx, [parent_id]).get(parent_id)
    if parent and parent.phase is Phase.OPEN and parent.intent is Intent.KILL:
        ledger.watch(Job.from_row(ledger.tx.row(SELECT_JOBS, keys=[parent_id])), ())


def _drop_changes(tx: Transaction) -> bool:
    first, oldest = tx.scalar(_FIRST_CHANGE), tx.scalar(_OLDEST_UNREAD)
    last = min((first or 0) + CHUNK_ROWS, counter(tx, "file_changes") if oldest is None else oldest)
    return bool(first and tx.execute(file_changes.delete().where(file_changes.c.id <= last)).rowcount)


def _drop_files(tx: Transaction) -> bool:
    if not (parent_id := tx.scalar(_OVER)):
        return False
    own, this = intake_files.c.job_id == parent_id, intakes.c.job_id == parent_id
    if names := [row.name for row in tx.rows(sa.select(intake_files.c.name).where(own).limit(CHUNK_ROWS))]:
        tx.change_in(intake_files.delete().where(own, intake_files.c.name.in_(KEYS)), names)
        tx.execute(intakes.update().where(this), listed=0, revision=0)
    else:
        tx.execute(intakes.delete().where(this))
    return True
