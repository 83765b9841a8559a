"""Takes sandboxes and the catalogue files of the server's own store into a backup, and out of it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import sqlalchemy as sa

from dirac_wms.core.errors import NotFound, Unavailable, WmsError
from dirac_wms.db.database import CHUNK_ROWS, Database
from dirac_wms.db.tables import catalogue, replicas
from dirac_wms.db.tables.archive_tables import stored
from dirac_wms.server.upkeep import files
from dirac_wms.server.upkeep.installation import Installation
from dirac_wms.services.data.elements import measure
from dirac_wms.services.data.replicas import MANAGED, Health
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.restore import recovery
from dirac_wms.services.restore.replica_check import judge
from dirac_wms.storage.element import SERVER, StorageElement
from dirac_wms.storage.sandboxes import remote_path
from dirac_wms.wire.checksums import Hasher

PARTS = SANDBOXES, DATA = "sandboxes", "data"

_OWN_REPLICAS = (
    sa.select(*catalogue.c["id", "name", "sha256"], replicas)
    .join(replicas, replicas.c.file_id == catalogue.c.id)
    .where(replicas.c.element == SERVER)
)
# One that nothing holds may not have been written yet.
_HELD_SANDBOXES = sa.select(*stored.c["id", "sha256"]).where(stored.c.due_at.is_(None))


@dataclass
class Gaps:
    """What the database names, and a backup couldn't get."""

    damaged: list[str] = field(default_factory=list)  # hashes of sandboxes, and logical names
    outage: str = ""  # of the element that has the sandboxes


def save(server: Installation, job_db: Database, draft: Path, earlier: Path | None) -> Gaps:
    """Adds those that `draft` lacks."""
    gaps, elements = Gaps(), server.elements()

    def has(part: str, sha256: str, source: Callable[[], BinaryIO]) -> bool:
        folder = draft / part
        return files.path_of(folder, sha256).exists() or files.add(
            folder, sha256, source, earlier and earlier / part
        )

    local = set(files.hashes_in(server.sandboxes))
    remote = elements.get(server.settings.sandbox_element)
    for sha256 in sorted(local):
        path = files.path_of(server.sandboxes, sha256)
        if not has(SANDBOXES, sha256, partial(_read, path)) and path.exists():
            gaps.damaged.append(sha256)

    def fetch(sha256: str) -> BinaryIO:
        if not remote or gaps.outage:
            raise NotFound(sha256)
        return remote.open(remote_path(sha256))

    for row in _rows(job_db, _HELD_SANDBOXES, stored):
        try:
            if row.sha256 not in local and not has(SANDBOXES, row.sha256, partial(fetch, row.sha256)):
                gaps.damaged += [] if gaps.outage else [row.sha256]
        except Unavailable as error:
            gaps.outage = error.message
    for row in _rows(job_db, _OWN_REPLICAS, catalogue):
        try:
            is_saved = has(
                DATA, files.name_for(row.sha256, row.path), partial(elements[SERVER].open, row.path)
            )
        except Unavailable as error:
            is_saved, gaps.outage = False, error.message
        if not is_saved and row.state != Health.BAD:
            gaps.damaged.append(row.name)
    return gaps


def restore_sandboxes(
    backup: Path, server: Installation, elements: Mapping[str, StorageElement], job_db: Database
) -> int:
    """Into the sandbox folder, unless the `sandbox_element` still has them. Returns how many are lost."""
    remote, saved = elements.get(server.settings.sandbox_element), backup / SANDBOXES
    held = {row.sha256 for row in _rows(job_db, _HELD_SANDBOXES, stored)}
    lost = 0
    for sha256 in sorted(held.union(files.hashes_in(saved))):
        path = files.path_of(saved, sha256)
        try:
            size = remote.size(remote_path(sha256)) if remote else None
        except NotFound:
            size = None
        except Unavailable:
            size = remote = None
        if size is not None and (not path.exists() or size == path.stat().st_size):
            continue
        if not files.is_sound(server.sandboxes, sha256):
            lost += not files.add(server.sandboxes, sha256, partial(_read, path))
    files.sync_folders(server.sandboxes)
    present = list(files.hashes_in(server.sandboxes))
    job_db.write(lambda tx: recovery.list_strays(tx, present))
    return lost


def restore_data(backup: Path, folder: Path, store: StorageElement, db: JobDb, job_db: Database) -> None:
    """Afterwards a replica on the server's own store, which is `folder`, is good if it has its checksum."""
    strays = {str(path.relative_to(folder)) for path in folder.glob(f"**/{MANAGED}/*/*")}
    for row in _rows(job_db, _OWN_REPLICAS, catalogue):
        strays.discard(row.path)
        found, saved = "", files.name_for(row.sha256, row.path)
        with contextlib.suppress(WmsError):
            found = measure(store.open(row.path), Hasher.like(row.sha256)).text
        # A file that somebody registered in place, and has changed since, is theirs to keep.
        if found != row.sha256 and (row.managed or not found) and files.is_sound(backup / DATA, saved):
            store.write(row.path, files.path_of(backup / DATA, saved))
            found = row.sha256
        if (health := Health.GOOD if found == row.sha256 else Health.BAD) != row.state:
            judge(db, {health: [row]})
    db.write(lambda tx: recovery.list_stray_data(tx, strays))


def _read(path: Path) -> BinaryIO:
    return path.open("rb")


def _rows(database: Database, query: sa.Select[*tuple[Any, ...]], table: sa.Table) -> Iterator[Any]:
    """In pages, so that no transaction stays open. An old revision may lack the table."""
    if not database.read(lambda tx: sa.inspect(tx.connection).has_table(table.name)):
        return
    page, last = query.where(table.c.id > sa.bindparam("last")).order_by(table.c.id).limit(CHUNK_ROWS), 0
    while rows := database.read(lambda tx: tx.rows(page, last=last)):  # noqa: B023
        yield from rows
        last = rows[-1].id
