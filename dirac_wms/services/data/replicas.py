"""The catalogue's rows: files, where their replicas are, and paths that are to be deleted."""

import re
import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.core.errors import Conflict
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import catalogue, copies, loose_files, replicas
from dirac_wms.db.tables.data_tables import retired_files, superseded_names
from dirac_wms.services.data.metadata.rows import drop_metadata
from dirac_wms.services.jobdb.ledger import Ledger

# Below an owner's prefix, the folder whose paths the server chooses.
MANAGED = ".wms"
# How long a path that is being written may stay unpublished.
LOOSE_SECONDS = 24 * 3600

# `0` follows `/`.
_BELOW = (
    sa.select(catalogue.c.id)
    .where(catalogue.c.name > sa.bindparam("low"), catalogue.c.name < sa.bindparam("high"))
    .limit(1)
)
_WITHIN = (
    sa.select(catalogue.c.id)
    .where(catalogue.c.name.between(sa.bindparam("low"), sa.bindparam("high")))
    .limit(1)
)
_IDS = sa.select(catalogue.c.name, catalogue.c.id).where(catalogue.c.name.in_(KEYS))
_SUPERSEDED = superseded_names.c.name.in_(KEYS)
THIS_REPLICA = sa.and_(replicas.c.file_id == sa.bindparam("file"), replicas.c.element == sa.bindparam("at"))
DROP_LOOSE = loose_files.delete().where(loose_files.c.id.in_(KEYS))


class Health(StrEnum):
    GOOD = "good"
    SUSPECT = "suspect"  # a reader complained, and the Replica Manager will check
    UNCHECKED = "unchecked"  # a restore brought it back, and its element hasn't been asked yet
    BAD = "bad"


_PLACEMENT = (
    sa.select(replicas.c.element, sa.func.count(), sa.func.sum(replicas.c.file_id))
    .join_from(catalogue, replicas, replicas.c.file_id == catalogue.c.id)
    .where(catalogue.c.name.in_(KEYS), replicas.c.state != Health.BAD.value)
    .group_by(replicas.c.element)
)


class Replica(NamedTuple):
    element: str
    path: str
    managed: bool
    state: str


@dataclass(slots=True)
class DataFile:
    id: int
    name: str
    owner: str
    owner_group: str
    size: int
    sha256: str  # or its Adler-32 and size, as `wire.checksums` describes
    job_id: int = 0
    attempt: int = 0
    created_at: float = 0
    replicas: list[Replica] = field(default_factory=list)

    @property
    def usable(self) -> list[Replica]:
        """Good ones first."""
        return sorted(
            (r for r in self.replicas if r.state != Health.BAD), key=lambda r: r.state != Health.GOOD
        )

    @property
    def elements(self) -> frozenset[str]:
        return frozenset(replica.element for replica in self.replicas if replica.state != Health.BAD)

    @property
    def readers(self) -> list[str]:
        return [self.owner, f"group {self.owner_group}", "operators"]

    def readable_by(self, owner: str, group: str) -> bool:
        return self.owner == owner or self.owner_group == group


_FILES = sa.select(*(catalogue.c[each.name] for each in fields(DataFile) if each.name != "replicas"))
_BY_NAME = _FILES.where(catalogue.c.name.in_(KEYS)).order_by(catalogue.c.name)
_BY_ID = _FILES.where(catalogue.c.id.in_(KEYS)).order_by(catalogue.c.name)
_BY_JOB = _FILES.where(catalogue.c.job_id.in_(KEYS)).order_by(catalogue.c.name)
ALL_REPLICAS = sa.select(replicas.c.file_id, *replicas.c[Replica._fields])
_REPLICAS = ALL_REPLICAS.where(replicas.c.file_id.in_(KEYS)).order_by(replicas.c.element)


def files_named(tx: Transaction, names: Iterable[str], lock: bool = False) -> dict[str, DataFile]:
    rows = tx.rows_in(_BY_NAME.with_for_update() if lock else _BY_NAME, sorted(set(names)))
    return {file.name: file for file in _with_replicas(tx, rows)}


def placement(tx: Transaction, names: Sequence[str]) -> Counter[tuple[str, str]]:
    """Sums that change when one of these files is replaced, or it or a usable replica comes or goes."""
    sums = Counter[tuple[str, str]]()
    for element, count, ids in tx.rows_in(_PLACEMENT, names):
        sums.update({(element, "files"): count, (element, "ids"): int(ids)})
    return sums


def file_with_id(tx: Transaction, file_id: int, lock: bool = False) -> DataFile | None:
    return next(
        iter(_with_replicas(tx, tx.rows(_BY_ID.with_for_update() if lock else _BY_ID, keys=[file_id]))), None
    )


def files_made_by(tx: Transaction, job_ids: Sequence[int]) -> list[DataFile]:
    return _with_replicas(tx, tx.rows_in(_BY_JOB, job_ids))


def any_within(tx: Transaction, starts: Sequence[str]) -> bool:
    """False, in one query, if no name lies among those that begin with one of these."""
    return bool(starts and tx.row(_WITHIN, low=min(starts), high=max(f"{each}\U0010ffff" for each in starts)))


def require_no_clash(tx: Transaction, names: Sequence[str]) -> None:
    """A name is a file or a folder, never both, or one would hide the other."""
    above = {folder[:-1]: name for name in names for folder in logical_names.folders_above(name)}
    for file in files_named(tx, above):
        raise Conflict(f"{above[file]} can't be made, because {file} is a file", name=file)
    may_be_folders = len(names) == 1 or any_within(tx, [f"{name}/" for name in names])
    for name in names:
        if name in above or (may_be_folders and tx.row(_BELOW, low=f"{name}/", high=f"{name}0")):
            raise Conflict(f"{name} is a folder: name a file in it, or end it with /", name=name)


def _with_replicas(tx: Transaction, rows: Sequence[Any]) -> list[DataFile]:
    files = {row.id: DataFile(*row) for row in rows}
    for file_id, *replica in tx.rows_in(_REPLICAS, list(files)):
        files[file_id].replicas.append(Replica(*replica))
    return list(files.values())


def managed_path(group: str, owner: str, name: str) -> str:
    """A path that nothing else will ever have."""
    plain = re.sub(r"[^A-Za-z0-9._-]", "_", name.rpartition("/")[2])[-100:]
    unique = secrets.token_hex(12)
    return f"{logical_names.home(group, owner)[1:]}/{MANAGED}/{unique[:2]}/{unique}-{plain}"


def note_loose(tx: Transaction, element: str, path: str, due_at: float) -> int:
    values = {"element": element, "path": path, "job_id": 0, "number": 0, "plan": "", "due_at": due_at}
    return int(tx.execute(loose_files.insert(), **values).lastrowid)


def announce(ledger: Ledger, name: str) -> None:
    # Open-ended campaigns watch folders, as may jobs in the first edition of the JDL.
    ledger.changed_files.add(name)
    ledger.signal([name, *logical_names.folders_above(name)])


class Arrival(NamedTuple):
    """A new file with its first replica."""

    file: DataFile
    element: str
    path: str
    managed: bool = True


def add_files(ledger: Ledger, arrivals: Sequence[Arrival]) -> None:
    """Gives each file its id."""
    tx, new = ledger.tx, [arrival.file for arrival in arrivals]
    rows = [
        {
            "name": f.name,
            "owner": f.owner,
            "owner_group": f.owner_group,
            "size": f.size,
            "sha256": f.sha256,
            "job_id": f.job_id,
            "attempt": f.attempt,
            "created_at": tx.now,
        }
        for f in new
    ]
    tx.insert(catalogue, rows)
    ids = dict(tx.rows_in(_IDS, [file.name for file in new]))
    for file in new:
        file.id = ids[file.name]
        announce(ledger, file.name)
    places = [
        {"file_id": file.id, "element": element, "path": path, "managed": managed}
        for file, element, path, managed in arrivals
    ]
    tx.insert(replicas, places, state=Health.GOOD.value)


def add_replica(ledger: Ledger, file: DataFile, element: str, path: str, managed: bool) -> None:
    """It takes the place of one that the element has. The file must be locked."""
    drop_replicas(ledger, file, [replica for replica in file.replicas if replica.element == element])
    ledger.tx.insert_row(
        replicas, file_id=file.id, element=element, path=path, managed=managed, state=Health.GOOD.value
    )


def drop_replicas(ledger: Ledger, file: DataFile, dropped: Iterable[Replica]) -> None:
    tx = ledger.tx
    for replica in dropped:
        tx.execute(replicas.delete().where(THIS_REPLICA), file=file.id, at=replica.element)
        if replica.managed:
            note_loose(tx, replica.element, replica.path, tx.now)
            ledger.notification.copies = True
    announce(ledger, file.name)


def drop_files(ledger: Ledger, dropped: Sequence[DataFile]) -> None:
    tx, ids = ledger.tx, [file.id for file in dropped]
    discard(ledger, [(r.element, r.path) for file in dropped for r in file.replicas if r.managed])
    for column in (replicas.c.file_id, copies.c.file_id, catalogue.c.id):
        tx.change_in(column.table.delete().where(column.in_(KEYS)), ids)
    # Last, since a change of metadata has the file's row locked, and may still be adding to it.
    drop_metadata(tx, ids)
    for file in dropped:
        announce(ledger, file.name)


def retire_files(
    ledger: Ledger, retired: Sequence[DataFile], root_id: int = 0, is_rerun: bool = False
) -> None:
    """Drops them, so that jobs which rely on them will notice. `root_id` is the submission that does it.

    With `is_rerun` they are its own, so later submissions can't be taken to have waited for it.
    """
    if retired:
        drop_files(ledger, retired)
        ledger.exclude_others()  # so that the ids follow the order of commits
        rows = [{"name": f.name, "sha256": f.sha256, "retired_at": ledger.tx.now} for f in retired]
        ledger.tx.insert(retired_files, rows, root_id=0 if is_rerun else root_id)
        ledger.tx.change_in(superseded_names.delete().where(_SUPERSEDED), [file.name for file in retired])
        ledger.tx.insert(superseded_names, [{"name": file.name} for file in retired if root_id])


def superseded_among(tx: Transaction, gone: Iterable[str]) -> set[str]:
    """Of names that have no file, those that lost it to ReplaceOutput."""
    return {row.name for row in tx.rows_in(sa.select(superseded_names).where(_SUPERSEDED), list(gone))}


def discard(ledger: Ledger, places: Sequence[tuple[str, str]]) -> None:
    """Has the paths on these elements deleted."""
    rows = [{"element": element, "path": path, "due_at": ledger.tx.now} for element, path in places]
    ledger.tx.insert(loose_files, rows, job_id=0, number=0, plan="")
    ledger.notification.copies |= bool(places)


def suspect(ledger: Ledger, file_id: int, element: str) -> None:
    complaint = replicas.update().where(THIS_REPLICA, replicas.c.state != Health.BAD.value)
    ledger.tx.execute(complaint, file=file_id, at=element, state=Health.SUSPECT.value)
    ledger.notification.copies = True


def condemn(ledger: Ledger, file: DataFile, replica: Replica) -> None:
    """For one that the server itself has found missing or damaged."""
    same = replicas.update().where(THIS_REPLICA, replicas.c.path == replica.path)
    ledger.tx.execute(same, file=file.id, at=replica.element, state=Health.BAD.value)
    announce(ledger, file.name)
