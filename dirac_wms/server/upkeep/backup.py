"""Backs up a server that may be running."""

import contextlib
import fcntl
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TypedDict

import msgspec
import sqlalchemy as sa

from dirac_wms import __version__
from dirac_wms.core.errors import BadInput, Conflict, Unavailable
from dirac_wms.db.backup.kinds import JOB_DB, KINDS, PROVENANCE_DB
from dirac_wms.db.backup.snapshots import save, snapshots
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.engine import file_url
from dirac_wms.db.installation import BACKUP, Fact, facts, facts_if_any, set_facts
from dirac_wms.server.saved_settings import in_force
from dirac_wms.server.state import write_private
from dirac_wms.server.upkeep import own_files, stored_files
from dirac_wms.server.upkeep.files import count_in, sha256_of, sync, sync_folders
from dirac_wms.server.upkeep.installation import Databases, Installation
from dirac_wms.services.auth import revocations
from dirac_wms.services.jobdb.records import iso_time

MANIFEST = "backup.json"
_NAMES = "[0-9]" * 8 + "T" + "[0-9]" * 6 + "." + "[0-9]" * 3 + "Z"
# Servers go back to deleting files this long after a backup has died.
_KEEP_SECONDS = 600


class Manifest(msgspec.Struct):
    release: str
    taken_at: float
    sha256: dict[str, str]  # of each file that isn't named by its hash, by its path
    sandboxes: int
    installation: str = ""


class BackupReport(TypedDict):
    Backup: str
    Time: str
    Sandboxes: int
    DataFiles: int
    Damaged: list[str]
    Outage: str  # why files are missing that the next backup may get
    Removed: list[str]
    LeftOut: list[str]
    Warnings: list[str]


def backups_in(folder: Path) -> list[Path]:
    """The complete ones, oldest first."""
    return sorted(manifest.parent for manifest in folder.glob(f"{_NAMES}/{MANIFEST}"))


def read_manifest(backup: Path) -> Manifest:
    try:
        return msgspec.json.decode((backup / MANIFEST).read_bytes(), type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadInput(f"{backup / MANIFEST} is damaged: {error}") from None


def back_up(given: Installation, folder: Path, keep: int = 0) -> BackupReport:
    """Adds a backup to `folder`. It gets its name only once all of it is on disk."""
    with given.existing(alone=False) as databases, _draft_in(folder) as draft:
        # The stores are where the server says, which may have had more on its command line.
        server = Installation(given.state, in_force(given.state) or given.settings)
        earlier, installation = backups_in(folder), databases[JOB_DB].read(facts_if_any).get(Fact.ID, "")
        links = earlier[-1] if earlier else None
        _require_one_installation(links, installation)
        warnings = _invite_revocations(server, folder)
        with _files_kept(databases[JOB_DB]) as are_kept:
            if not are_kept:
                # Then the best that can be done is to look both before and after the snapshot.
                stored_files.save(server, databases[JOB_DB], draft, links)
            taken_at = _save_databases(databases, draft)
            with contextlib.closing(Database(file_url(draft / JOB_DB.file_name))) as snapshot:
                gaps = stored_files.save(server, snapshot, draft, links)
        sums = own_files.save(server, draft)
        for kind in KINDS:
            sync(draft / kind.file_name)
            sums[kind.file_name] = sha256_of(draft / kind.file_name)
        sandboxes, data = (count_in(draft / part) for part in stored_files.PARTS)
        manifest = Manifest(__version__, taken_at, sums, sandboxes, installation)
        write_private(draft / MANIFEST, msgspec.json.encode(manifest))
        sync_folders(draft)
        name = datetime.fromtimestamp(taken_at, UTC).strftime("%Y%m%dT%H%M%S.%f")[:-3] + "Z"
        path = draft.rename(folder / name)
        sync(folder)
        # One that lacks files must not take the place of one that has them.
        removed = earlier[: max(len(earlier) + 1 - keep, 0)] if keep and not gaps.outage else []
        for old in removed:
            # Half of a backup must not pass for one.
            shutil.rmtree(old.rename(draft))
        try:
            own_files.note_backups(server.shared, folder)
        except OSError as error:
            warnings.append(f"the server can't be told to have pilots hide the backup: {error}")
    others = [element.name for element in server.settings.storage_elements]
    return {
        "Backup": str(path),
        "Time": iso_time(taken_at),
        "Sandboxes": sandboxes,
        "DataFiles": data,
        "Damaged": gaps.damaged,
        "Outage": gaps.outage,
        "Removed": list(map(str, removed)),
        "LeftOut": ["the credential key", *(f"the catalogue's files on {name}" for name in others)],
        "Warnings": warnings,
    }


def _require_one_installation(newest: Path | None, installation: str) -> None:
    with contextlib.suppress(BadInput):
        if newest and read_manifest(newest).installation not in ("", installation):
            raise Conflict(
                f"{newest.parent} holds the backups of another installation, which this one's would "
                "displace: give it a folder of its own"
            )


def _invite_revocations(server: Installation, folder: Path) -> list[str]:
    """From now on the servers note each beside the backups, where it outlasts their machine."""
    try:
        (folder / revocations.FOLDER).mkdir(mode=0o700, exist_ok=True)
        own_files.note_backup_folder(server.shared, folder)
    except OSError as error:
        return [f"the server can't be told to note later revocations in {folder}: {error}"]
    return []


@contextlib.contextmanager
def _files_kept(job_db: Database) -> Iterator[bool]:
    """Meanwhile servers delete no file. False if they can't be told, as on a full disk or an old schema."""
    name, done = BACKUP + secrets.token_hex(4), threading.Event()

    def keep_for(seconds: float) -> bool:
        def write(tx: Transaction) -> None:
            dead = [
                key for key, until in facts(tx).items() if key.startswith(BACKUP) and float(until) < tx.now
            ]
            set_facts(tx, dict.fromkeys(dead, "") | {name: repr(tx.now + seconds) if seconds else ""})

        try:
            job_db.write(write)
        except (Unavailable, sa.exc.DatabaseError):
            return False
        return True

    def renew() -> None:
        while not done.wait(_KEEP_SECONDS / 10):
            keep_for(_KEEP_SECONDS)

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield keep_for(_KEEP_SECONDS)
    finally:
        done.set()
        renewer.join()
        keep_for(0)


def _save_databases(databases: Databases, draft: Path) -> float:
    taken_at = time.time()
    with snapshots(databases[JOB_DB], databases[PROVENANCE_DB]) as pair:
        for kind, snapshot in zip(KINDS, pair, strict=True):
            save(snapshot, kind, draft / kind.file_name)
            snapshot.connection.rollback()
    return taken_at


@contextlib.contextmanager
def _draft_in(folder: Path) -> Iterator[Path]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = folder / ".unfinished-backup"
    with (folder / ".backup.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error is a file system without locks.
            if isinstance(error, BlockingIOError):
                raise Conflict(f"another backup is being written to {folder}") from None
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(mode=0o700)
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)
