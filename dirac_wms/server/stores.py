"""Opens the server's databases and its sandbox store."""

import logging
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path

from dirac_wms.core.errors import BadInput, Unavailable
from dirac_wms.core.settings import unknown_name
from dirac_wms.db import migrations
from dirac_wms.db.database import SERVER_SILENCE_SECONDS, Database
from dirac_wms.db.provenance import database as provenance
from dirac_wms.services.settings import ServerSettings
from dirac_wms.storage.element import StorageElement
from dirac_wms.storage.sandboxes import SandboxStore

log = logging.getLogger(__name__)


def database_url(given: str, state: Path, file_name: str) -> str:
    """The given URL, or else that of a SQLite file in the state folder."""
    if given:
        return given
    # SQLite gives its journals this file's mode, and the database holds users' output.
    (state / file_name).touch(mode=0o600)
    return f"sqlite:///{str(state).replace('%', '%25').replace('?', '%3F')}/{file_name}"


def open_job_db(url: str, state: Path) -> Database:
    database = Database(database_url(url, state, "jobs.db"), silence_seconds=SERVER_SILENCE_SECONDS)
    logging.getLogger("alembic").setLevel(logging.WARNING)
    try:
        migrations.upgrade(database)
    except BaseException:
        database.close()
        raise
    return database


def open_provenance_db(url: str, state: Path, job_db: Database | None = None) -> Database:
    """A wrong database is refused. One that is out of reach is not: jobs run without it."""
    archive = provenance.ProvenanceDb(database_url(url, state, "provenance.db"), job_db=job_db)
    # The server's own file can wait until it is needed, which saves a short `run` the time.
    if url:
        reached: Future[None] = Future()
        threading.Thread(target=_reach, args=[archive, reached], daemon=True).start()
        try:
            reached.result(provenance.STALL_SECONDS)
        except (Unavailable, TimeoutError) as error:
            reason = str(error) or "the Provenance DB does not answer"
            log.warning("%s. Nothing is archived until it is back", reason)
    return archive


def _reach(archive: Database, reached: Future[None]) -> None:
    try:
        reached.set_result(archive.read(lambda tx: None))
    except Exception as error:
        reached.set_exception(error)


def open_store(state: Path, elements: Mapping[str, StorageElement], settings: ServerSettings) -> SandboxStore:
    folder, name = settings.sandbox_path(state), settings.sandbox_element
    if name and name not in elements:
        raise BadInput(f"sandbox_element: {unknown_name('storage element', name, elements)}")
    try:
        return SandboxStore(folder, elements.get(name))
    except OSError as error:
        raise BadInput(f"{folder} can't hold the sandboxes: {error.strerror}") from None
