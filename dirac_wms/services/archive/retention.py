"""Lets go of archived jobs' sandboxes when the retention time is over, or their owner asks."""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum

import sqlalchemy as sa

from dirac_wms.db.database import KEYS, Database, Transaction
from dirac_wms.db.provenance.tables import families
from dirac_wms.db.tables import files
from dirac_wms.services.archive.families import Family, counter, load_families, next_members, sealed
from dirac_wms.services.archive.holds import holds_of, release_holds
from dirac_wms.services.archive.offspring import has_offspring
from dirac_wms.services.ledger import JobDb, Ledger
from dirac_wms.services.replicas import note_loose
from dirac_wms.services.settings import ServerSettings

_CHUNK = 250
_RECHECK_SECONDS = 24 * 3600


class Stage(StrEnum):
    KEPT = "kept"
    CLEARING = "clearing"
    INPUTS = "inputs"  # only those are left, to make catalogue files again
    GONE = "gone"


_THESE = families.c.job_id.in_(KEYS)
_IS_KEPT = families.c.sandboxes == Stage.KEPT.value
_OLD = sa.select(families).where(_IS_KEPT, families.c.ended_at <= sa.bindparam("by")).limit(_CHUNK)
_DUE = sa.select(families).where(families.c.due_at <= sa.bindparam("now")).limit(_CHUNK)
_UPDATE = families.update().where(_THESE)
_EXPIRED = sa.select(families.c.job_id).where(_THESE, ~_IS_KEPT)
_AT_SITES = sa.select(files.c.element, files.c.path).where(
    files.c.job_id.in_(KEYS), files.c.element.is_not(None)
)
_EMPTY = files.update().where(files.c.job_id.in_(KEYS)).values(data=None, element=None, path=None)


def expired(archive: Transaction, root_ids: Sequence[int]) -> set[int]:
    """The families whose output is gone. Its rows in `files` stay, with sizes and checksums only."""
    return {row.job_id for row in archive.rows_in(_EXPIRED, root_ids)}


def is_expired(archive: Transaction, root_id: int) -> bool:
    return bool(expired(archive, [root_id]))


class Retention:
    def __init__(self, db: JobDb, archive: Database, settings: ServerSettings) -> None:
        self._db = db
        self._archive = archive
        self._settings = settings

    def hurry(self, root_ids: Sequence[int]) -> None:
        def mark(archive: Transaction) -> None:
            counter(archive, "recorded", lock=True)
            archive.change_in(_UPDATE.where(families.c.sandboxes != Stage.GONE.value), root_ids, due_at=0.0)

        self._archive.write(mark)

    def run_once(self) -> bool:
        """Readers are told first, and the last to change is the row that says what is left to do."""
        if not self._db.read(lambda tx: counter(tx, "archived")):
            return False
        due = self._archive.read(self._due)
        # A crash may have left these in the Job DB, which still serves their output.
        leaving = self._db.read(lambda tx: sealed(tx, (family.job_id for family, _ in due)))
        due = [(family, done) for family, done in due if family.job_id not in leaving]
        if not due:
            return False
        members = next_members(due, _CHUNK)
        more = Counter(root_id for root_id, _ in members)
        ids = [job_id for _, job_id in members]
        finished = [family for family, done in due if done + more[family.job_id] >= family.size]
        inputs = self._db.read(lambda tx: holds_of(tx, [family.job_id for family in finished], True))
        with_inputs = {hold.job_id for hold in inputs}
        kept = {
            f.job_id
            for f in finished
            if f.job_id in with_inputs and has_offspring(self._db, self._archive, f)
        }

        def begin(archive: Transaction) -> Sequence[tuple[str, str]]:
            archive.change_in(_UPDATE.where(_IS_KEPT), list(more), sandboxes=Stage.CLEARING.value, due_at=0.0)
            return archive.rows_in(_AT_SITES, ids)

        def release(ledger: Ledger) -> None:
            for element, path in at_sites:
                note_loose(ledger.tx, element, path, ledger.tx.now)
            unneeded = [hold for hold in inputs if hold.job_id not in kept]
            release_holds(ledger, [*holds_of(ledger.tx, ids, False), *unneeded])

        def finish(archive: Transaction) -> None:
            archive.change_in(_EMPTY, ids)
            for family, done in due:
                if more[family.job_id] and (family.size > 1 or family.job_id in kept):
                    archive.change_in(_UPDATE, [family.job_id], position=done + more[family.job_id])
            again = archive.now + _RECHECK_SECONDS
            archive.change_in(_UPDATE, list(kept), sandboxes=Stage.INPUTS.value, due_at=again)
            gone = [family.job_id for family in finished if family.job_id not in kept]
            archive.change_in(_UPDATE, gone, sandboxes=Stage.GONE.value, due_at=None)

        at_sites = self._archive.write(begin)
        self._db.change(release)
        self._archive.write(finish)
        return True

    def _due(self, archive: Transaction) -> list[tuple[Family, int]]:
        """Each with how many of its jobs are done, and the nearest to done first."""
        by = archive.now - self._settings.sandbox_retention_seconds
        rows = [*archive.rows(_DUE, now=archive.now), *archive.rows(_OLD, by=by)]
        done = {row.job_id: row.position for row in rows}
        due = [(family, done[family.job_id]) for family in load_families(archive, list(done))]
        return sorted(due, key=lambda pair: pair[0].size - pair[1])
