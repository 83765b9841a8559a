"""Says why each file of the sandbox store is kept, and counts what each owner keeps."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import sandboxes
from dirac_wms.db.tables.archive_tables import holds, sandbox_usage, stored
from dirac_wms.services.jobdb.ledger import Ledger

_OWNER: sa.BindParameter[str] = sa.bindparam("whose")
_ON_FILE = sa.exists().where(holds.c.sha256 == stored.c.sha256)
_LISTED = sa.select(stored.c.sha256).where(stored.c.sha256.in_(KEYS))
_OWNED = _LISTED.where(_ON_FILE.where(holds.c.owner == _OWNER))
_SET_DUE = stored.update().where(stored.c.sha256.in_(KEYS))
_ABANDON = _SET_DUE.where(~_ON_FILE, stored.c.due_at.is_(None))
_THESE = sa.and_(
    holds.c.sha256.in_(KEYS),
    holds.c.owner == _OWNER,
    holds.c.job_id == sa.bindparam("job"),
    holds.c.is_input == sa.bindparam("input"),
)
_DROP = holds.delete().where(_THESE)
_DISOWN = sandboxes.delete().where(sandboxes.c.owner == _OWNER, sandboxes.c.sha256.in_(KEYS))
_COUNT = (
    sandbox_usage.update()
    .where(sandbox_usage.c.owner == _OWNER)
    .values(
        files=sandbox_usage.c.files + sa.bindparam("more"), size=sandbox_usage.c.size + sa.bindparam("larger")
    )
)


class Hold(NamedTuple):
    sha256: str
    owner: str
    job_id: int  # 0 for an upload that awaits its submission
    is_input: bool
    size: int
    due_at: float | None = None


ALL_HOLDS = sa.select(*holds.c[Hold._fields])
_OF_JOBS = ALL_HOLDS.where(holds.c.job_id.in_(KEYS), holds.c.is_input == sa.bindparam("input"))


def holds_of(tx: Transaction, job_ids: Sequence[int], is_input: bool) -> list[Hold]:
    return [Hold(*row) for row in tx.rows_in(_OF_JOBS, job_ids, input=is_input)]


def owned(tx: Transaction, owner: str, hashes: Iterable[str]) -> set[str]:
    return {row.sha256 for row in tx.rows_in(_OWNED, sorted(hashes), whose=owner)}


def add_holds(ledger: Ledger, new: Iterable[Hold]) -> None:
    """One that is there already is replaced."""
    tx = ledger.tx
    for owner, own in _by_owner(ledger, new).items():
        sizes = {hold.sha256: hold.size for hold in own}
        unlisted = sizes.keys() - {row.sha256 for row in tx.rows_in(_LISTED, list(sizes))}
        tx.insert(stored, [{"sha256": sha256, "doomed": False} for sha256 in sorted(unlisted)])
        tx.change_in(_SET_DUE, list(sizes), due_at=None)
        _count(tx, owner, [sizes[sha256] for sha256 in sizes.keys() - owned(tx, owner, sizes)], 1)
        _drop(tx, own)
        tx.insert(holds, [hold._asdict() for hold in own])


def release_holds(ledger: Ledger, old: Iterable[Hold]) -> None:
    """A file that nothing else holds is left to the collector. One that is gone already is no error."""
    tx = ledger.tx
    for owner, own in _by_owner(ledger, old).items():
        sizes = {hold.sha256: hold.size for hold in own}
        before = owned(tx, owner, sizes)
        _drop(tx, own)
        freed = sorted(before - owned(tx, owner, before))
        _count(tx, owner, [sizes[sha256] for sha256 in freed], -1)
        tx.change_in(_DISOWN, freed, whose=owner)
        tx.change_in(_ABANDON, freed, due_at=tx.now)


def _by_owner(ledger: Ledger, some: Iterable[Hold]) -> dict[str, set[Hold]]:
    found = defaultdict(set)
    for hold in some:
        ledger.exclude_others()
        found[hold.owner].add(hold)
    return found


def _drop(tx: Transaction, some: Iterable[Hold]) -> None:
    alike = defaultdict(list)
    for hold in some:
        alike[hold.owner, hold.job_id, hold.is_input].append(hold.sha256)
    for (owner, job_id, is_input), hashes in alike.items():
        tx.change_in(_DROP, hashes, whose=owner, job=job_id, input=is_input)


def _count(tx: Transaction, owner: str, sizes: Sequence[int], sign: int) -> None:
    if (
        sizes
        and not tx.execute(_COUNT, whose=owner, more=sign * len(sizes), larger=sign * sum(sizes)).rowcount
    ):
        tx.insert_row(
            sandbox_usage, owner=owner, files=len(sizes), size=sum(sizes), archived_files=0, archived_size=0
        )
