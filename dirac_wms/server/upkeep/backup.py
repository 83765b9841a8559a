"""Backs up a server that may be running."""

import contextlib
import fcntl
import shutil
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TypedDict

import msgspec

from dirac_wms import __version__
from dirac_wms.core.errors import Conflict
from dirac_wms.db.kinds import JOB_DB, KINDS, PROVENANCE_DB
from dirac_wms.db.snapshots import save, snapshots
from dirac_wms.server.state import write_private
from dirac_wms.server.upkeep.files import copy_sandboxes, sandbox_files, sha256_of, sync, sync_folders
from dirac_wms.server.upkeep.installation import Databases, Installation
from dirac_wms.services.records import iso_time

MANIFEST = "backup.json"
SANDBOXES = "sandboxes"
_NAMES = "[0-9]" * 8 + "T" + "[0-9]" * 6 + "." + "[0-9]" * 3 + "Z"


class Manifest(msgspec.Struct):
    release: str
    taken_at: float
    sha256: dict[str, str]  # of each database's file
    sandboxes: int


class BackupReport(TypedDict):
    Backup: str
    Time: str
    Sandboxes: int
    Damaged: list[str]
    Removed: list[str]
    LeftOut: list[str]


def backups_in(folder: Path) -> list[Path]:
    """The complete ones, oldest first."""
    return sorted(manifest.parent for manifest in folder.glob(f"{_NAMES}/{MANIFEST}"))


def back_up(server: Installation, folder: Path, keep: int = 0) -> BackupReport:
    """Adds a backup to `folder`. It gets its name only once all of it is on disk."""
    with server.existing(alone=False) as databases, _draft_in(folder) as draft:
        earlier = backups_in(folder)
        links = earlier[-1] / SANDBOXES if earlier else None
        # Before the snapshot, for the files that are collected just after it, and again for new ones.
        copy_sandboxes(server.sandboxes, draft / SANDBOXES, links)
        taken_at = _save_databases(databases, draft)
        damaged = copy_sandboxes(server.sandboxes, draft / SANDBOXES, links)
        manifest = Manifest(
            __version__,
            taken_at,
            {kind.file_name: sha256_of(draft / kind.file_name) for kind in KINDS},
            sum(1 for _ in sandbox_files(draft / SANDBOXES)),
        )
        write_private(draft / MANIFEST, msgspec.json.encode(manifest))
        sync_folders(draft)
        name = datetime.fromtimestamp(taken_at, UTC).strftime("%Y%m%dT%H%M%S.%f")[:-3] + "Z"
        path = draft.rename(folder / name)
        sync(folder)
        removed = earlier[: max(len(earlier) + 1 - keep, 0)] if keep else []
        for old in removed:
            # Half of a backup must not pass for one.
            shutil.rmtree(old.rename(draft))
    return {
        "Backup": str(path),
        "Time": iso_time(taken_at),
        "Sandboxes": manifest.sandboxes,
        "Damaged": sorted(damaged),
        "Removed": list(map(str, removed)),
        "LeftOut": _left_out(server),
    }


def _save_databases(databases: Databases, draft: Path) -> float:
    taken_at = time.time()
    with snapshots(databases[JOB_DB], databases[PROVENANCE_DB]) as pair:
        for kind, snapshot in zip(KINDS, pair, strict=True):
            save(snapshot, kind, draft / kind.file_name)
            snapshot.connection.rollback()
            sync(draft / kind.file_name)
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


def _left_out(server: Installation) -> list[str]:
    element, data = server.settings.sandbox_element, server.settings.shared_path(server.state) / "data"
    return [
        "the settings, the TLS key, the credential key and the operator's token",
        f"the catalogue's files, in {data} and on other storage elements",
        *([f"the sandboxes on the storage element {element}"] if element else []),
    ]
