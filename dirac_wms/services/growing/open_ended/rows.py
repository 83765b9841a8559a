"""One campaign's rows in `intakes` and `intake_files`."""

from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Intent, Phase, Progress
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables.intake_tables import intake_files, intakes
from dirac_wms.services.jobdb.ledger import JobDb, Ledger
from dirac_wms.services.jobdb.parents import load_progress

# In place of a subjob's id.
WAITING, REFUSED = 0, -1

_THIS = intakes.c.job_id == sa.bindparam("parent")
_OWN = intake_files.c.job_id == sa.bindparam("parent")
_FILES = sa.select(intake_files).where(_OWN)
_NAMED = intake_files.c.name.in_(KEYS)
_WITH = intake_files.c.subjob_id == sa.bindparam("holder")
_PAGE = (
    _FILES.where(_WITH, intake_files.c.name > sa.bindparam("after"))
    .order_by(intake_files.c.name)
    .limit(sa.bindparam("limit"))
)
_OF_SUBJOBS = _FILES.where(intake_files.c.subjob_id.in_(KEYS))
_FIRST_NAMES = _OF_SUBJOBS.with_only_columns(
    sa.func.min(intake_files.c.name), intake_files.c.subjob_id
).group_by(intake_files.c.subjob_id)
_COUNT = sa.select(sa.func.count()).where(_OWN, _WITH)
_OLDEST = sa.select(sa.func.min(intake_files.c.seen_at)).where(_OWN, _WITH)
_MADE_BY = _FILES.where(intake_files.c.maker_id.between(sa.bindparam("first"), sa.bindparam("last"))).limit(1)
_ASSIGN = (
    intake_files.update()
    .where(_OWN, intake_files.c.name == sa.bindparam("file"))
    .values(subjob_id=sa.bindparam("holder"), maker_id=sa.bindparam("maker"))
)


class Stage(StrEnum):
    SCAN = "scan"  # it has yet to look at the files that were there when it began to listen
    LISTEN = "listen"
    SETTLED = "settled"  # it is closing, and has all the files that it will take


class Overtaken(Exception):
    """Another server has worked on the campaign, or it was killed. Nothing has been changed."""


class IntakeRows:
    """For one pass. A change commits only if no other pass has made one, so what it has read holds."""

    def __init__(self, db: JobDb, job_id: int) -> None:
        self._db = db
        self.job_id = job_id
        self.revision = 0

    def load(self, tx: Transaction) -> Any:
        return tx.row(sa.select(intakes).where(_THIS), parent=self.job_id)

    def progress(self, tx: Transaction) -> Progress:
        found = load_progress(tx, [self.job_id]).get(self.job_id)
        if not found or found.phase is not Phase.OPEN or found.intent is Intent.KILL:
            raise Overtaken
        return found

    def advance(self, ledger: Ledger, **values: object) -> None:
        """The first step of every change. After the commit, add one to `revision`."""
        ledger.exclude_others()
        self.progress(ledger.tx)
        unchanged = intakes.update().where(_THIS, intakes.c.revision == sa.bindparam("seen"))
        known = {"parent": self.job_id, "seen": self.revision, "revision": self.revision + 1}
        if not ledger.tx.execute(unchanged, **known, **values).rowcount:
            raise Overtaken

    def change(self, work: Callable[[Ledger], object] = lambda ledger: None, **values: object) -> None:
        """`values` are columns of `intakes`."""

        def commit(ledger: Ledger) -> None:
            self.advance(ledger, **values)
            work(ledger)

        self._db.change(commit)
        self.revision += 1

    def named(self, tx: Transaction, names: Sequence[str]) -> dict[str, Any]:
        return {row.name: row for row in tx.rows_in(_FILES.where(_NAMED), names, parent=self.job_id)}

    def page(self, tx: Transaction, holder: int, limit: int, after: str = "") -> Sequence[Any]:
        """The first by name of those that are WAITING or REFUSED."""
        return tx.rows(_PAGE, parent=self.job_id, holder=holder, after=after, limit=limit)

    def of_subjobs(self, tx: Transaction, job_ids: Sequence[int]) -> list[Any]:
        return tx.rows_in(_OF_SUBJOBS, job_ids, parent=self.job_id)

    def first_names(self, tx: Transaction, job_ids: Sequence[int]) -> list[tuple[str, int]]:
        """Of these subjobs, each with its id."""
        return [(name, job_id) for name, job_id in tx.rows_in(_FIRST_NAMES, job_ids, parent=self.job_id)]

    def waiting_since(self, tx: Transaction) -> float | None:
        since: float | None = tx.scalar(_OLDEST, parent=self.job_id, holder=WAITING)
        return since

    def any_made_by(self, tx: Transaction, job_ids: range) -> Any:
        return tx.row(_MADE_BY, parent=self.job_id, first=job_ids.start, last=job_ids.stop - 1)

    def add(self, ledger: Ledger, makers: Mapping[str, int], holder: int = WAITING) -> None:
        rows = [{"name": name, "maker_id": maker_id} for name, maker_id in makers.items()]
        ledger.tx.insert(intake_files, rows, job_id=self.job_id, subjob_id=holder, seen_at=ledger.tx.now)
        if holder == WAITING:
            self._count(ledger, waiting=len(rows))

    def drop(self, ledger: Ledger, rows: Sequence[Any]) -> None:
        """Of files that no subjob has."""
        names, refused = [row.name for row in rows], sum(row.subjob_id == REFUSED for row in rows)
        ledger.tx.change_in(intake_files.delete().where(_OWN, _NAMED), names, parent=self.job_id)
        self._count(ledger, waiting=refused - len(rows), refused=-refused)

    def refuse(self, ledger: Ledger, names: Sequence[str], problem: str) -> None:
        """Of files that wait."""
        change = intake_files.update().where(_OWN, _NAMED)
        ledger.tx.change_in(change, names, parent=self.job_id, subjob_id=REFUSED, problem=problem)
        self._count(ledger, waiting=-len(names), refused=len(names))

    def assign(self, ledger: Ledger, subjobs: Mapping[str, int], makers: Mapping[str, int]) -> None:
        """Gives files that wait to these subjobs."""
        rows = [
            {"parent": self.job_id, "file": name, "holder": job_id, "maker": makers[name]}
            for name, job_id in subjobs.items()
        ]
        ledger.tx.each(_ASSIGN, rows)
        self._count(ledger, waiting=-len(rows), taken=len(rows))

    def recount(self, ledger: Ledger) -> None:
        """The rows may have gone while the campaign was in the archive."""
        counts = [ledger.tx.scalar(_COUNT, parent=self.job_id, holder=each) for each in (WAITING, REFUSED)]

        def edit(progress: Progress) -> None:
            progress.files_waiting, progress.files_refused = counts

        ledger.edit_parent(self.job_id, edit)

    def _count(self, ledger: Ledger, waiting: int = 0, refused: int = 0, taken: int = 0) -> None:
        def edit(progress: Progress) -> None:
            progress.files_waiting = (progress.files_waiting or 0) + waiting
            progress.files_refused = (progress.files_refused or 0) + refused
            progress.files_taken = (progress.files_taken or 0) + taken

        if waiting or refused or taken:
            ledger.edit_parent(self.job_id, edit)
