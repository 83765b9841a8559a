"""Lets files into the sandbox store within their owners' quotas, and deletes those that nothing holds."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import sqlalchemy as sa

from dirac_wms.core.errors import NotPermitted, TooLarge, Unavailable, WmsError
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import MB
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.installation import may_delete_files
from dirac_wms.db.tables.archive_tables import holds, sandbox_usage, stored
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.ledger import JobDb, Ledger
from dirac_wms.services.sandboxes.sandbox_refs import ALL_HOLDS, Hold, add_holds, owned, release_holds
from dirac_wms.storage.sandboxes import SandboxStore, Upload

log = logging.getLogger(__name__)

_BATCH = 100
# How long an upload is kept for its submission: the retention time, within these bounds.
_UPLOAD_SECONDS = (3600, 24 * 3600)
# A server that has doomed a file starts to delete it only in the first quarter of this time.
_DOOM_SECONDS = 100
_FILE = sa.select(stored).where(stored.c.sha256 == sa.bindparam("hash"))
_DUE = sa.select(stored).where(stored.c.due_at <= sa.bindparam("now")).limit(_BATCH)
_UPDATE = stored.update().where(stored.c.id.in_(KEYS))
_FORGET = stored.delete().where(stored.c.id.in_(KEYS))
_UNCLAIMED = ALL_HOLDS.where(holds.c.due_at <= sa.bindparam("now")).limit(_BATCH)
_FILES = (sandbox_usage.c.files + sa.func.coalesce(sandbox_usage.c.archived_files, 0)).label("files")
USED_BYTES = (sandbox_usage.c.size + sa.func.coalesce(sandbox_usage.c.archived_size, 0)).label("size")
_EVERYONE = sa.select(sandbox_usage.c.owner, _FILES, USED_BYTES)
_USAGE = _EVERYONE.where(sandbox_usage.c.owner == sa.bindparam("whose"))


class QuotaRecord(TypedDict):
    Owner: str
    Files: int
    Bytes: int
    QuotaBytes: int | None


class Sandboxes:
    def __init__(self, db: JobDb, store: SandboxStore, settings: ServerSettings) -> None:
        self._db = db
        self._store = store
        self._settings = settings
        least, most = _UPLOAD_SECONDS
        self.upload_seconds = min(max(settings.sandbox_retention_seconds, least), most)

    def keep(self, upload: Upload, record: Callable[[Ledger], Hold]) -> None:
        """Stores a file. `record` enters it in the books, may refuse it, and says who holds it."""
        listing = self._db.change(lambda ledger: self._list(ledger, upload.sha256))
        if listing:
            self._store.keep(upload)

        def confirm(ledger: Ledger) -> None:
            hold = record(ledger)
            ledger.exclude_others()
            row = ledger.tx.row(_FILE, hash=upload.sha256)
            if not row or row.doomed or row.id != listing:
                raise _Overtaken
            add_holds(ledger, [hold])

        try:
            self._db.change(confirm)
        except _Overtaken:
            # What was written may have come after the deletion, and must not stay unlisted.
            self._db.change(lambda ledger: self._list(ledger, upload.sha256))
            raise Unavailable("an old copy of this file is just being deleted: upload it again") from None

    def _list(self, ledger: Ledger, sha256: str) -> int:
        """The id of the file's row, which a deletion doesn't outlive. 0 while one is under way."""
        ledger.exclude_others()
        tx = ledger.tx
        row, due_at = tx.row(_FILE, hash=sha256), tx.now + self.upload_seconds
        if row and not row.doomed:
            if row.due_at is not None:
                tx.change_in(_UPDATE, [row.id], due_at=due_at)
            return int(row.id)
        if row and row.due_at > tx.now:
            return 0
        tx.change_in(_FORGET, [row.id] if row else [])
        return int(tx.execute(stored.insert(), sha256=sha256, due_at=due_at, doomed=False).lastrowid)

    def check_quota(self, tx: Transaction, owner: str, upload: Upload | None = None) -> None:
        """Refuses an upload that doesn't fit or, without one, an owner whose output has passed the quota."""
        if not (quota := self._quota_bytes(owner)):
            return
        usage = tx.row(_USAGE, whose=owner)
        used = usage.size if usage else 0
        more = upload.size if upload and not owned(tx, owner, [upload.sha256]) else 0
        if used + more > quota:
            wanted = f", so {more / MB:.1f} MB more don't fit" if more else ""
            raise TooLarge(
                f"the sandboxes of {owner} take {used / MB:.1f} MB of a quota of {quota // MB} MB{wanted}: "
                "`dirac-wms quota --jobs` lists the largest, and `dirac-wms delete --sandboxes IDS` "
                "frees those of jobs that have ended"
            )

    def quotas(self, caller: Caller, owner: str = "") -> list[QuotaRecord]:
        """An operator who names nobody gets everyone's."""
        if owner not in ("", caller.owner) and not caller.is_operator:
            raise NotPermitted("only an operator can see another user's quota")
        names, query = {owner or caller.owner}, _USAGE.params(whose=owner or caller.owner)
        if caller.is_operator and not owner:
            names.update(self._settings.sandbox_quotas_mb)
            query = _EVERYONE.where(_FILES > 0)
        usage = {row.owner: row for row in self._db.read(lambda tx: tx.rows(query))}
        return [
            {
                "Owner": name,
                "Files": usage[name].files if name in usage else 0,
                "Bytes": usage[name].size if name in usage else 0,
                "QuotaBytes": self._quota_bytes(name) or None,
            }
            for name in sorted(names | usage.keys())
        ]

    def _quota_bytes(self, owner: str) -> int:
        return self._settings.sandbox_quotas_mb.get(owner, self._settings.sandbox_quota_mb) * MB

    def collect(self) -> bool:
        """A background duty."""

        def has_work(tx: Transaction) -> bool:
            is_due = tx.row(_DUE, now=tx.now) or tx.row(_UNCLAIMED, now=tx.now)
            return bool(is_due) and may_delete_files(tx)

        if not self._db.read(has_work):
            return False
        deadline, deleted = time.monotonic() + _DOOM_SECONDS / 4, []
        doomed = self._db.change(_doom)
        try:
            for row in doomed:
                if time.monotonic() < deadline:
                    self._store.delete(row.sha256)
                    deleted.append(row.id)
        except WmsError as error:
            log.warning("a sandbox could not be deleted, and will be tried again: %s", error.message)
        self._db.write(lambda tx: tx.change_in(_FORGET, deleted))
        return len(deleted) == len(doomed)


class _Overtaken(Exception):
    """The collector came between a file's listing and its hold."""


def _doom(ledger: Ledger) -> Sequence[Any]:
    ledger.exclude_others()
    tx = ledger.tx
    if not may_delete_files(tx):  # a backup has just begun
        return []
    release_holds(ledger, [Hold(*row) for row in tx.rows(_UNCLAIMED, now=tx.now)])
    rows = tx.rows(_DUE, now=tx.now)
    tx.change_in(_UPDATE, [row.id for row in rows], doomed=True, due_at=tx.now + _DOOM_SECONDS)
    return rows
