"""Finds a state folder's databases, and refuses any that aren't its own."""

import contextlib
import logging
import secrets
from pathlib import Path

import msgspec
import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, Conflict
from dirac_wms.db.backup.copying import UNFINISHED, transfer, used_table
from dirac_wms.db.backup.kinds import JOB_DB, PROVENANCE_DB, DatabaseKind
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.engine import file_url, parse_url, sqlite_file, url_beside
from dirac_wms.db.installation import Fact, Facts, are_a_pair, facts, facts_if_any, set_facts
from dirac_wms.db.tables import tokens
from dirac_wms.db.tables.server_tables import installation
from dirac_wms.server.state import turn_at, write_private
from dirac_wms.services.auth.tokens import token_hash
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.wire.privacy import close_to_others

log = logging.getLogger(__name__)

RECORD = "installation.json"
_REMEDY = (
    "Give that one as database_url or --db, or bring back a backup with `dirac-wms db restore`. "
    "A new installation needs a new folder"
)


class Record(msgspec.Struct):
    """What a state folder, or a shared folder, knows of its Job DB."""

    id: str
    generation: float
    database: str  # without its password


def database_urls(state: Path, settings: ServerSettings) -> dict[DatabaseKind, str]:
    job_db = settings.database_url or file_url(state / JOB_DB.file_name)
    archive = settings.provenance_url
    is_one_place = archive and not sqlite_file(archive) and parse_url(archive) == parse_url(job_db)
    return {JOB_DB: job_db, PROVENANCE_DB: archive if archive and not is_one_place else url_beside(job_db)}


def make_private(url: str) -> None:
    """SQLite gives its journals this file's mode, and the database holds users' output."""
    if path := sqlite_file(url):
        # Touching a file that is open would drop this process's locks on it. A missing folder shows later.
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            path.touch(mode=0o600, exist_ok=False)
        for ending in ("", "-wal", "-shm", "-journal"):
            close_to_others(f"{path}{ending}")


def read_record(folder: Path) -> Record | None:
    try:
        return msgspec.json.decode((folder / RECORD).read_bytes(), type=Record)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadInput(
            f"{folder / RECORD} can't be read: {error}. Remove it, and the next start writes it again"
        ) from None


def require_own_job_db(job_db: Database, state: Path, shared: Path) -> None:
    """It changes nothing, so that a database that is refused stays as it was."""
    # In this order, since a server that starts beside this one writes the database first.
    records = {folder: record for folder in (state, shared) if (record := read_record(folder))}
    try:
        revision, found = job_db.read(lambda tx: (JOB_DB.revision(tx), facts_if_any(tx)))
    except sa.exc.DatabaseError as error:
        raise BadInput(f"{job_db.url} can't be opened: {error.orig}") from None
    if revision == UNFINISHED:
        raise BadInput(f"{job_db.url} holds only part of a copy or a restore: run that again")
    if Fact.MOVED_TO in found:
        raise Conflict(
            f"the Job DB {job_db.url} is stale: `db copy` moved its data to {found[Fact.MOVED_TO]}. "
            "Give the settings whose database_url names that"
        )
    what = f"the Job DB {job_db.url} is {'of another installation' if revision else 'empty'}"
    for folder, record in records.items():
        if not revision and record.database == str(job_db.url):
            raise Conflict(
                f"{what}, though {folder} has served from it. Put its data back, or bring back a backup with "
                "`dirac-wms db restore`. A new installation needs a new folder"
            )
        if record.id != found.get(Fact.ID):
            raise Conflict(f"{what}, and {folder} belongs to the one in {record.database}. {_REMEDY}")
    if state in records and records[state].generation > float(found.get(Fact.GENERATION, 0)):
        raise Conflict(
            f"the Job DB {job_db.url} is stale: a copy or a restore in {records[state].database} has taken "
            f"its place. Give that as database_url or, to go back all the same, remove {state / RECORD}"
        )
    if state not in records and not _may_have_served(state, job_db, bool(revision)):
        raise Conflict(
            f"{what}, and doesn't know the operator of {state}, which has served another. {_REMEDY}"
        )


def _may_have_served(state: Path, job_db: Database, has_tables: bool) -> bool:
    """A folder of an older release has no record, but its database has its operator's token."""
    file = state / "operator.token"
    if not (state / "operator.login").exists():
        return True
    if not has_tables or not file.exists() or not (token := file.read_text().strip()):
        return has_tables
    known = sa.select(tokens.c.id).where(tokens.c.sha256 == token_hash(token))
    return bool(job_db.read(lambda tx: tx.row(known)))


def new_id() -> str:
    return secrets.token_hex(16)


def adopt(job_db: Database, state: Path, shared: Path) -> Facts:
    """Ties the folders to a Job DB of the current revision. A full disk only puts that off."""

    def name(tx: Transaction) -> Facts:
        # Not `set_facts`: of two servers that start together, the second must lose and read again.
        if Fact.ID not in facts(tx):
            tx.insert_row(installation, name=Fact.ID.value, value=new_id())
        return facts(tx)

    if Fact.ID not in (found := job_db.read(facts)):
        found = job_db.write(name)
    try:
        write_records(found, job_db, state, shared)
    except OSError as error:
        log.warning("%s can't be written yet: %s", state / RECORD, error.strerror)
    return found


def write_records(found: Facts, job_db: Database, state: Path, shared: Path) -> None:
    record = Record(found[Fact.ID], float(found.get(Fact.GENERATION, 0)), str(job_db.url))
    if read_record(state) != record:
        write_private(state / RECORD, msgspec.json.encode(record))
    if not read_record(shared):
        with turn_at(shared):
            write_private(shared / RECORD, msgspec.json.encode(record))


def archive_left_in(state: Path, settings: ServerSettings, job_db: Database) -> str:
    """The URL of the state folder's own file, if the archive is still there and not beside the Job DB.

    That is where older releases kept it, wherever the Job DB was.
    """
    file, beside = state / PROVENANCE_DB.file_name, database_urls(state, settings)[PROVENANCE_DB]
    if settings.provenance_url or not settings.database_url or not file.exists():
        return ""
    if (other := sqlite_file(beside)) and other.resolve() == file.resolve():
        return ""
    make_private(beside)
    with contextlib.closing(Database(beside)) as new, contextlib.closing(Database(file_url(file))) as old:
        if used_table(new, PROVENANCE_DB):
            return ""
        try:
            found, is_used = old.read(facts_if_any), used_table(old, PROVENANCE_DB)
        except sa.exc.DatabaseError as error:
            raise BadInput(f"{file} can't be opened: {error.orig}") from None
        is_ours = Fact.MOVED_TO not in found and are_a_pair(job_db.read(facts_if_any), found)
        return file_url(file) if is_used and is_ours else ""


def bring_archive(state: Path, settings: ServerSettings, job_db: Database) -> None:
    """Moves it beside the Job DB, if it isn't there yet. It is safe to interrupt."""
    if not (left := archive_left_in(state, settings, job_db)):
        return
    beside = database_urls(state, settings)[PROVENANCE_DB]
    with contextlib.closing(Database(left)) as old, contextlib.closing(Database(beside)) as new:
        log.warning("Moving the archive from %s to %s, beside the Job DB", old.url.database, new.url)
        PROVENANCE_DB.upgrade(old)
        old.read(lambda tx: transfer({PROVENANCE_DB: tx}, {PROVENANCE_DB: new}))
        mark_moved(old, new)
        log.warning("The archive is moved and verified, and %s can be removed", old.url.database)


def mark_moved(source: Database, target: Database) -> None:
    source.write(lambda tx: set_facts(tx, {Fact.MOVED_TO: str(target.url)}))
