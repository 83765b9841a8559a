"""Brings a backup back into empty databases."""

import contextlib
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import TypedDict

import msgspec
import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, Conflict, NotFound, WmsError
from dirac_wms.core.settings import parse_settings
from dirac_wms.db.backup.copying import require_empty, transfer
from dirac_wms.db.backup.kinds import JOB_DB, KINDS, PROVENANCE_DB, DatabaseKind
from dirac_wms.db.backup.snapshots import snapshots
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.engine import file_url
from dirac_wms.db.installation import BACKUP, Fact, Facts, facts, set_facts
from dirac_wms.server.databases import new_id, read_record, write_records
from dirac_wms.server.saved_settings import IN_FORCE, RESTORED, as_yaml
from dirac_wms.server.state import claim_folder, write_private
from dirac_wms.server.upkeep import own_files, stored_files
from dirac_wms.server.upkeep.backup import MANIFEST, Manifest, backups_in, read_manifest
from dirac_wms.server.upkeep.files import sha256_of
from dirac_wms.server.upkeep.installation import Databases, Installation, opened, record
from dirac_wms.server.upkeep.later_commands import repeat_commands
from dirac_wms.services.auth import revocations
from dirac_wms.services.auth.tokens import token_hash
from dirac_wms.services.common.notifications import Notifier
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.data.elements import Stores
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.restore import recovery, replica_check, resumption
from dirac_wms.storage.element import SERVER
from dirac_wms.wire.endpoint import Endpoint

# The old server's places, which it may still be using, its share of the work, and what is set for one start.
_NOT_INHERITED = (
    *("database_url", "provenance_url", "shared_folder", "sandbox_folder"),
    *("services", "ignore_stopped_servers", "ignore_lost_archive"),
)
# The server checks the replicas that are left after this.
_CHECK_SECONDS = 60
_LOST_FILES_NAMED = 1000


class RestoreReport(TypedDict):
    Backup: str
    Time: str
    Rows: dict[str, int]
    Requeued: int  # jobs that pilots held
    NextJobID: int
    LostSandboxes: int
    LostFiles: list[str]
    Outages: list[str]  # of storage elements whose replicas are still unchecked
    RevokedTokens: int  # those that were still valid in the backup
    Delegators: list[str]
    Status: resumption.RestoreStatus
    URL: str  # in the operator's login


def find_backup(given: Path) -> Path:
    """`given` is a backup, or a folder whose newest backup is meant."""
    backup = given if (given / MANIFEST).exists() else next(reversed(backups_in(given)), None)
    if not backup:
        raise NotFound(f"{given} is not a backup and holds none: a backup has a file {MANIFEST}")
    return backup


def settings_of(backup: Path, overrides: Sequence[str]) -> ServerSettings:
    """Those that were in force, for a server in another place."""
    saved, file = ServerSettings(), backup / own_files.SETTINGS
    if sha256 := read_manifest(backup).sha256.get(own_files.SETTINGS):
        _require_sound(file, sha256, file)
        saved = parse_settings(ServerSettings, file.read_bytes(), str(file))
    # No credential comes back, so a key that is gone isn't missed.
    dropped = (*_NOT_INHERITED, *["credential_key_file"] * (not Path(saved.credential_key_file).exists()))
    saved = msgspec.structs.replace(saved, **{name: getattr(ServerSettings(), name) for name in dropped})
    return parse_settings(ServerSettings, as_yaml(saved), str(file), overrides)


def restore(server: Installation, given: Path, next_job_id: int = 0, is_trial: bool = False) -> RestoreReport:
    backup = find_backup(given)
    manifest = read_manifest(backup)
    with claim_folder(server.state), opened(server.urls) as targets, _scratch_in(server.state) as scratch:
        for kind, target in targets.items():
            require_empty(target, kind)
        identity = _identity(server, backup, manifest, is_trial)
        # All is made ready in a scratch copy, so that the targets never hold a live lease.
        with opened(_unpack(backup, manifest, scratch)) as drafts:
            job_db = drafts[JOB_DB]
            next_job_id = _renumber(drafts, manifest, next_job_id)
            identity = _mark(drafts, identity, is_trial)
            server = _settle_in(server, backup, manifest, is_trial)
            requeued = _void_leases(job_db, server.settings)
            db = _with_ledger(job_db, server.settings)
            delegators = resumption.pause(db, iso_time(manifest.taken_at))
            known = _revoked_since(server, backup, scratch)
            revoked = job_db.write(lambda tx: revocations.revoke_again(tx, known))
            url = _check_operator_login(server.state, job_db)
            elements = server.elements()
            lost_sandboxes = stored_files.restore_sandboxes(backup, server, elements, job_db)
            recovery.drop_open_uploads(db)
            stored_files.restore_data(backup, server.data, elements[SERVER], db, job_db)
            outages = _check_remote_replicas(db, Stores(elements, server.settings))
            noted_in = [server.shared, backup.parent, *(each / own_files.SHARED for each in _newest(backup))]
            repeat_commands(server, drafts, revocations.commands_after(known, manifest.taken_at), noted_in)
            with snapshots(job_db, drafts[PROVENANCE_DB]) as pair:
                rows = transfer(dict(zip(KINDS, pair, strict=True)), targets)
            write_records(identity, targets[JOB_DB], server.state, server.shared)
            return {
                "Backup": str(backup),
                "Time": iso_time(manifest.taken_at),
                "Rows": rows,
                "Requeued": requeued,
                "NextJobID": next_job_id,
                "LostSandboxes": lost_sandboxes,
                "LostFiles": db.read(lambda tx: replica_check.lost_files(tx, _LOST_FILES_NAMED)),
                "Outages": outages,
                "RevokedTokens": revoked,
                "Delegators": delegators,
                "Status": db.read(resumption.status),
                "URL": url,
            }


@contextlib.contextmanager
def _scratch_in(state: Path) -> Iterator[Path]:
    scratch = state / "restoring"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(mode=0o700)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _identity(server: Installation, backup: Path, manifest: Manifest, is_trial: bool) -> Facts:
    """A trial is another installation. A backup of an older release has no id, and takes its successors'."""
    own = new_id() if is_trial else manifest.installation
    for later in [] if own else backups_in(backup.parent)[-1:]:
        with contextlib.suppress(BadInput):
            own = read_manifest(later).installation
    for folder in (server.state, server.shared):
        if known := read_record(folder):
            own = own or known.id
            if known.id != own:
                raise Conflict(
                    f"{folder} belongs to another installation, whose Job DB is {known.database}: "
                    "restore into a new folder"
                )
    return {Fact.ID: own or new_id(), Fact.RESTORED_AT: repr(time.time())}


def _unpack(backup: Path, manifest: Manifest, scratch: Path) -> dict[DatabaseKind, str]:
    """It checks every file that the manifest lists, before anything is changed."""
    databases = [kind.file_name for kind in KINDS]
    for name in {*databases, *manifest.sha256}:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise BadInput(
                f"{backup / MANIFEST} is damaged: it names {name[:200]!r}, which is outside the backup"
            )
        file = backup / name
        if name in databases and file.exists():
            file = Path(shutil.copyfile(file, scratch / name))
        _require_sound(file, manifest.sha256.get(name), backup / name)
    return {kind: file_url(scratch / kind.file_name) for kind in KINDS}


def _require_sound(file: Path, sha256: str | None, shown: Path) -> None:
    if not file.exists():
        raise BadInput(f"the backup is damaged: {shown} is missing")
    if sha256_of(file) != sha256:
        raise BadInput(f"{shown} is damaged: its checksum isn't the one in {MANIFEST}")


def _renumber(drafts: Databases, manifest: Manifest, next_job_id: int) -> int:
    """Upgrades them, and skips the ids that may have been given out since. Returns the next job id."""
    skipped = recovery.ids_since(time.time() - manifest.taken_at)
    for kind, draft in drafts.items():
        kind.upgrade(draft)
        draft.write(lambda tx: recovery.skip_serials(tx, kind.metadata, skipped))  # noqa: B023
    last = drafts[JOB_DB].read(recovery.last_job_id)
    if 0 < next_job_id <= last:
        raise BadInput(f"--next-job-id must be above {last}, which the backup has given out already")
    next_job_id = next_job_id or last + skipped + 1

    def note(tx: Transaction) -> None:
        recovery.set_last_job_id(tx, next_job_id - 1)
        record(tx, "db restore", backupTime=iso_time(manifest.taken_at), nextJobId=next_job_id)

    drafts[JOB_DB].write(note)
    return next_job_id


def _mark(drafts: Databases, identity: Facts, is_trial: bool) -> Facts:
    """Returns the Job DB's facts."""

    def mark(tx: Transaction) -> Facts:
        over = dict.fromkeys((name for name in facts(tx) if name.startswith(BACKUP)), "")
        trial: Facts = {Fact.TRIAL: "yes"} if is_trial else {}
        set_facts(tx, over | identity | trial | {Fact.GENERATION: identity[Fact.RESTORED_AT]})
        return facts(tx)

    drafts[PROVENANCE_DB].write(lambda tx: set_facts(tx, identity))
    return drafts[JOB_DB].write(mark)


def _settle_in(server: Installation, backup: Path, manifest: Manifest, is_trial: bool) -> Installation:
    """Brings back the small files, and leaves the settings where `serve` finds them."""
    settings = own_files.restore(backup, list(manifest.sha256), server)
    if is_trial:
        # It would send its callers to the original, and sign in to that one's account.
        settings = msgspec.structs.replace(
            settings, public_url="", files_url="", files_listen="", jabber=None
        )
    text = b"# From `db restore`. The server and the db commands read it when they are given no --config.\n"
    write_private(server.state / RESTORED, text + as_yaml(settings))
    (server.state / IN_FORCE).unlink(missing_ok=True)
    own_files.note_backups(server.shared, backup.parent)
    return Installation(server.state, settings)


def _newest(backup: Path) -> list[Path]:
    """The newest backup beside it, if that is another."""
    return [each for each in backups_in(backup.parent) if each.name > backup.name][-1:]


def _revoked_since(server: Installation, backup: Path, scratch: Path) -> dict[str, float]:
    """What the servers have noted beside their database and beside the backups, and the newest backup."""
    sources = [revocations.noted(server.shared), revocations.noted(backup.parent)]
    for later in _newest(backup):
        # It may be damaged, and that may be why an older one is restored.
        with contextlib.suppress(OSError, WmsError, sa.exc.DatabaseError):
            sources.append(revocations.noted(later / own_files.SHARED))
            copy = shutil.copyfile(later / JOB_DB.file_name, scratch / "later.db")
            with contextlib.closing(Database(file_url(copy))) as database:
                sources.append(database.read(revocations.revoked_in))
    return dict(sorted((item for times in sources for item in times.items()), key=lambda item: item[1]))


def _check_operator_login(state: Path, job_db: Database) -> str:
    """Returns its URL. If its token has been revoked since, the server is left to make a new one."""
    token, login, url = state / "operator.token", state / "operator.login", ""
    with contextlib.suppress(OSError, ValueError):
        url = Endpoint.from_login_string(login.read_text()).url
    if token.exists() and token_hash(token.read_text().strip()) in job_db.read(revocations.revoked_in):
        token.unlink()
        login.unlink(missing_ok=True)
    return url


def _with_ledger(database: Database, settings: ServerSettings) -> JobDb:
    db = JobDb(database, Notifier(), settings.campaign_failure_limit)
    db.bookkeeper.half_life_seconds = settings.share_half_life_seconds
    return db


def _void_leases(job_db: Database, settings: ServerSettings) -> int:
    # Ending them now would charge their owners for all the time since the backup.
    then = job_db.read(recovery.last_sign_of_life)
    with contextlib.closing(Database(file_url(Path(job_db.url.database or "")), lambda: then)) as past:
        return recovery.void_leases(_with_ledger(past, settings), settings)


def _check_remote_replicas(db: JobDb, stores: Stores) -> list[str]:
    db.write(replica_check.doubt_remote_replicas)
    check, deadline = replica_check.ReplicaCheck(db, stores), time.monotonic() + _CHECK_SECONDS
    while check.run_once() and time.monotonic() < deadline:
        pass
    return list(check.outages.values())
