"""Copies files, checks doubted replicas, and deletes what nothing refers to."""

import contextlib
import logging
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.errors import NotFound, Unavailable, WmsError
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.installation import may_delete_files
from dirac_wms.db.tables import attempts, copies, loose_files
from dirac_wms.db.tables import replicas as replica_rows
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.data import replicas
from dirac_wms.services.data.elements import Stores, has_checksum, read_through
from dirac_wms.services.data.replicas import DataFile, Health, Replica
from dirac_wms.services.jobdb.ledger import JobDb, Ledger
from dirac_wms.storage.sandboxes import SandboxStore, Upload

log = logging.getLogger(__name__)

MAX_TRIES = 5
# A copy that takes longer than its claim may be made twice, which is harmless.
_SLOWEST_BYTES_A_SECOND = 1024 * 1024
_UNREACHABLE_SECONDS = 600
_RECHECK_SECONDS = 3600
_BAD_REPLICAS = replicas.ALL_REPLICAS.where(replica_rows.c.state == Health.BAD.value)
_THIS_COPY = sa.and_(copies.c.file_id == sa.bindparam("file"), copies.c.element == sa.bindparam("at"))
_DUE_COPY = sa.select(copies).where(copies.c.due_at <= sa.bindparam("now")).order_by(copies.c.due_at).limit(1)
_ASKED = sa.select(copies).where(copies.c.file_id.in_(KEYS), copies.c.element == sa.bindparam("at"))
_DUE_LOOSE = (
    sa.select(loose_files, attempts.c.holder_id)
    .outerjoin(
        attempts, (attempts.c.job_id == loose_files.c.job_id) & (attempts.c.number == loose_files.c.number)
    )
    .where(loose_files.c.due_at <= sa.bindparam("now"))
    .order_by(loose_files.c.due_at)
    .limit(50)
)


def want_copies(ledger: Ledger, files: Iterable[DataFile], element: str, retry_failed: bool) -> int:
    """Returns how many of the files aren't there yet."""
    tx = ledger.tx
    ids = sorted({file.id for file in files if element not in file.elements})
    asked = {row.file_id: row for row in tx.rows_in(_ASKED, ids, at=element)}
    rows = [{"file_id": file_id, "due_at": tx.now} for file_id in ids if file_id not in asked]
    tx.insert(copies, rows, element=element, tries=0, error="")
    failed = [file_id for file_id, row in asked.items() if row.due_at is None and retry_failed]
    again = copies.update().where(copies.c.file_id.in_(KEYS), copies.c.element == element)
    tx.change_in(again, failed, tries=0, error="", due_at=tx.now)
    ledger.notification.copies = True
    return len(ids)


def failed_copies(tx: Transaction, files: Iterable[DataFile], element: str) -> list[Any]:
    return [row for row in tx.rows_in(_ASKED, [file.id for file in files], at=element) if row.due_at is None]


class Copier:
    """Each of `max_transfers` threads runs passes of this, so that is the limit on parallel transfers."""

    def __init__(self, db: JobDb, stores: Stores, spool: SandboxStore, settings: ServerSettings) -> None:
        self._db = db
        self._stores = stores
        self._spool = spool
        self._settings = settings

    def run_once(self) -> bool:
        if not self._db.read(lambda tx: tx.row(_DUE_COPY, now=tx.now)):
            return False
        if claimed := self._db.write(self._claim):
            file, element, tries = claimed
            try:
                self._copy(file, element)
            except WmsError as error:
                self._note_failure(file, element, tries, error.message)
        return True

    def _claim(self, tx: Transaction) -> tuple[DataFile, str, int] | None:
        row = tx.row(_DUE_COPY.with_for_update(skip_locked=True), now=tx.now)
        if not row:
            return None
        file = replicas.file_with_id(tx, row.file_id)
        if not file or row.element in file.elements:
            tx.execute(copies.delete().where(_THIS_COPY), file=row.file_id, at=row.element)
            return None
        claimed_until = tx.now + self._settings.lease_seconds + file.size / _SLOWEST_BYTES_A_SECOND
        tx.execute(copies.update().where(_THIS_COPY), file=file.id, at=row.element, due_at=claimed_until)
        return file, row.element, row.tries + 1

    def _copy(self, file: DataFile, element: str) -> None:
        path = replicas.managed_path(file.owner_group, file.owner, file.name)
        upload = self._fetch(file)
        try:
            loose_id = self._db.write(
                lambda tx: replicas.note_loose(tx, element, path, tx.now + replicas.LOOSE_SECONDS)
            )
            self._stores[element].write(path, upload.path, upload.sha256)
        finally:
            upload.discard()

        def publish(ledger: Ledger) -> None:
            if current := replicas.file_with_id(ledger.tx, file.id, lock=True):
                ledger.tx.change_in(replicas.DROP_LOOSE, [loose_id])
                replicas.add_replica(ledger, current, element, path, managed=True)
            ledger.tx.execute(copies.delete().where(_THIS_COPY), file=file.id, at=element)

        self._db.change(publish)

    def _fetch(self, file: DataFile) -> Upload:
        problems = []
        for replica in file.usable:
            upload = self._spool.begin()
            try:
                opened = self._stores[replica.element].open(replica.path)
                for chunk in read_through(opened, file.sha256, partial(_refuse, replica)):
                    upload.write(chunk)
                upload.flush()
                return upload
            except WmsError as error:
                upload.discard()
                problems.append(error.message)
                if isinstance(error, NotFound):
                    _judge(self._db, file, replica, Health.BAD)
        raise NotFound(f"{file.name} can't be read: {'; '.join(problems) or 'it has no good replica'}")

    def _note_failure(self, file: DataFile, element: str, tries: int, message: str) -> None:
        log.warning(
            "copying %s to %s failed (try %d of %d): %s", file.name, element, tries, MAX_TRIES, message
        )

        def note(tx: Transaction) -> None:
            due_at = (
                tx.now + self._settings.retry_backoff_seconds * 2 ** (tries - 1)
                if tries < MAX_TRIES
                else None
            )
            values = {"tries": tries, "error": message, "due_at": due_at}
            tx.execute(copies.update().where(_THIS_COPY), file=file.id, at=element, **values)

        self._db.write(note)


def _refuse(replica: Replica) -> None:
    raise NotFound(f"its replica on {replica.element} has the wrong checksum")


def _judge(db: JobDb, file: DataFile, replica: Replica, health: Health) -> None:
    def judge(ledger: Ledger) -> None:
        same = replica_rows.update().where(replicas.THIS_REPLICA, replica_rows.c.path == replica.path)
        ledger.tx.execute(same, file=file.id, at=replica.element, state=health.value)
        replicas.announce(ledger, file.name)

    if health is Health.BAD:
        log.warning("the replica of %s on %s is missing or damaged", file.name, replica.element)
    db.change(judge)


class ReplicaCleaner:
    def __init__(self, db: JobDb, stores: Stores, settings: ServerSettings) -> None:
        self._db = db
        self._stores = stores
        self._settings = settings
        self._left_alone_until: dict[str, float] = {}
        self._next_round = 0.0

    def run_once(self) -> bool:
        self._recheck_bad_replicas()
        return self._check_a_suspect() | self._delete_loose_files()

    def _recheck_bad_replicas(self) -> None:
        """A file can come back, as when a disk is mounted again."""
        now = self._db.read(lambda tx: tx.now)
        if now < self._next_round:
            return
        self._next_round = now + _RECHECK_SECONDS
        for row in self._db.read(lambda tx: tx.rows(_BAD_REPLICAS)):
            file = self._db.read(lambda tx: replicas.file_with_id(tx, row.file_id))  # noqa: B023
            with contextlib.suppress(WmsError):
                if file and has_checksum(self._stores[row.element].open(row.path), file.sha256):
                    _judge(self._db, file, Replica(*row[1:]), Health.GOOD)

    def _check_a_suspect(self) -> bool:
        """The server checks a replica that a pilot reported, since the pilot's node may be at fault."""
        resting = [name for name, until in self._left_alone_until.items() if time.monotonic() < until]
        doubted = (replica_rows.c.state == Health.SUSPECT.value) & replica_rows.c.element.not_in(resting)
        row = self._db.read(lambda tx: tx.row(replicas.ALL_REPLICAS.where(doubted).limit(1)))
        if not row or not (file := self._db.read(lambda tx: replicas.file_with_id(tx, row.file_id))):
            return False
        try:
            sound = has_checksum(self._stores[row.element].open(row.path), file.sha256)
        except NotFound:
            sound = False
        except Unavailable:
            self._left_alone_until[row.element] = time.monotonic() + _UNREACHABLE_SECONDS
            return True
        _judge(self._db, file, Replica(*row[1:]), Health.GOOD if sound else Health.BAD)
        return True

    def _delete_loose_files(self) -> bool:
        """One statement reads a file with its attempt, and a closed attempt never publishes again."""

        def read(tx: Transaction) -> Sequence[Any]:
            due = tx.rows(_DUE_LOOSE, now=tx.now)
            return due if due and may_delete_files(tx) else []

        rows = self._db.read(read)
        deleted, later, unreachable = [], [], set()
        for row in rows:
            try:
                if row.holder_id or row.element in unreachable:
                    later.append(row.id)
                    continue
                self._stores[row.element].delete(row.path)
                deleted.append(row.id)
            except WmsError as error:
                log.warning("could not delete %s on %s: %s", row.path, row.element, error.message)
                unreachable.add(row.element)
                later.append(row.id)

        def note(tx: Transaction) -> None:
            tx.change_in(replicas.DROP_LOOSE, deleted)
            delay = replicas.LOOSE_SECONDS if unreachable else self._settings.lease_seconds
            tx.change_in(loose_files.update().where(loose_files.c.id.in_(KEYS)), later, due_at=tx.now + delay)

        if rows:
            self._db.write(note)
        return bool(rows)
