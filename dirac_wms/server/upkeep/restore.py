"""Brings a backup back into empty databases."""

import contextlib
import shutil
import time
from pathlib import Path
from typing import TypedDict

import msgspec
import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, NotFound, WmsError
from dirac_wms.db.copying import require_empty, transfer
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.engine import file_url
from dirac_wms.db.kinds import JOB_DB, KINDS, PROVENANCE_DB, Kind
from dirac_wms.db.snapshots import snapshots
from dirac_wms.server.state import claim_folder
from dirac_wms.server.upkeep.backup import MANIFEST, SANDBOXES, Manifest, backups_in
from dirac_wms.server.upkeep.files import copy_sandboxes, sandbox_files, sha256_of, sync_folders
from dirac_wms.server.upkeep.installation import Databases, Installation, opened, record
from dirac_wms.services import recovery, revocations
from dirac_wms.services.ledger import JobDb
from dirac_wms.services.notifications import Notifier
from dirac_wms.services.records import iso_time
from dirac_wms.services.settings import ServerSettings


class RestoreReport(TypedDict):
    Backup: str
    Time: str
    Rows: dict[str, int]
    Requeued: int
    NextJobID: int
    LostSandboxes: int
    RevokedTokens: int  # those that were still valid in the backup


def restore(server: Installation, given: Path, next_job_id: int = 0) -> RestoreReport:
    """`given` is a backup, or a folder whose newest backup is meant."""
    backup = given if (given / MANIFEST).exists() else next(reversed(backups_in(given)), None)
    if not backup:
        raise NotFound(f"{given} is not a backup and holds none: a backup has a file {MANIFEST}")
    manifest = _read_manifest(backup / MANIFEST)
    with claim_folder(server.state), opened(server.urls) as targets:
        for kind, target in targets.items():
            require_empty(target, kind)
        # The leases are voided in a scratch copy, so that the targets never hold a live one.
        scratch = server.state / "restoring"
        try:
            with opened(_unpack(backup, manifest, scratch)) as drafts:
                requeued, next_job_id = _recover(drafts, manifest, server.settings, next_job_id)
                damaged = copy_sandboxes(backup / SANDBOXES, server.sandboxes)
                sync_folders(server.sandboxes)
                present = [path.name for path in sandbox_files(server.sandboxes)]
                drafts[JOB_DB].write(lambda tx: recovery.list_strays(tx, present))
                known = _revoked_since(server, backup, scratch)
                revoked = drafts[JOB_DB].write(lambda tx: revocations.revoke_again(tx, known))
                with snapshots(drafts[JOB_DB], drafts[PROVENANCE_DB]) as pair:
                    rows = transfer(dict(zip(KINDS, pair, strict=True)), targets)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    missing = manifest.sandboxes - sum(1 for _ in sandbox_files(backup / SANDBOXES))
    return {
        "Backup": str(backup),
        "Time": iso_time(manifest.taken_at),
        "Rows": rows,
        "Requeued": requeued,
        "NextJobID": next_job_id,
        "LostSandboxes": len(damaged) + max(missing, 0),
        "RevokedTokens": revoked,
    }


def _revoked_since(server: Installation, backup: Path, scratch: Path) -> dict[str, float]:
    """What the server has noted beside its database, and what the newest backup beside this one knows."""
    times = revocations.noted(server.settings.shared_path(server.state))
    for later in [each for each in backups_in(backup.parent) if each.name > backup.name][-1:]:
        # It may be damaged, and that may be why an older one is restored.
        with contextlib.suppress(OSError, WmsError, sa.exc.DatabaseError):
            copy = shutil.copyfile(later / JOB_DB.file_name, scratch / "later.db")
            with contextlib.closing(Database(file_url(copy))) as database:
                times |= database.read(revocations.revoked_in)
    return times


def _read_manifest(path: Path) -> Manifest:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadInput(f"{path} is damaged: {error}") from None


def _unpack(backup: Path, manifest: Manifest, scratch: Path) -> dict[Kind, str]:
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(mode=0o700)
    for name in (kind.file_name for kind in KINDS):
        if sha256_of(shutil.copyfile(backup / name, scratch / name)) != manifest.sha256.get(name):
            raise BadInput(f"{backup / name} is damaged: its checksum isn't the one in {MANIFEST}")
    return {kind: file_url(scratch / kind.file_name) for kind in KINDS}


def _recover(
    drafts: Databases, manifest: Manifest, settings: ServerSettings, next_job_id: int
) -> tuple[int, int]:
    """Returns the number of jobs that will run again, and the next job id."""
    skipped = recovery.ids_since(time.time() - manifest.taken_at)
    for kind, draft in drafts.items():
        kind.upgrade(draft)
        draft.write(lambda tx: recovery.skip_serials(tx, kind.metadata, skipped))  # noqa: B023
    job_db = drafts[JOB_DB]
    last = job_db.read(recovery.last_job_id)
    if 0 < next_job_id <= last:
        raise BadInput(f"--next-job-id must be above {last}, which the backup has given out already")
    next_job_id = next_job_id or last + skipped + 1

    def note(tx: Transaction) -> None:
        recovery.set_last_job_id(tx, next_job_id - 1)
        record(tx, "db restore", backupTime=iso_time(manifest.taken_at), nextJobId=next_job_id)

    job_db.write(note)
    # Ending them now would charge their owners for all the time since the backup.
    then = job_db.read(recovery.last_sign_of_life)
    with contextlib.closing(Database(file_url(Path(job_db.url.database or "")), lambda: then)) as past:
        db = JobDb(past, Notifier(), settings.campaign_failure_limit)
        db.bookkeeper.half_life_seconds = settings.share_half_life_seconds
        return recovery.void_leases(db, settings), next_job_id
