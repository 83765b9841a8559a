"""Opens the server's databases and its sandbox store."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, Unavailable
from dirac_wms.core.settings import unknown_name
from dirac_wms.db import migrations
from dirac_wms.db.backup.kinds import JOB_DB, PROVENANCE_DB
from dirac_wms.db.database import SERVER_SILENCE_SECONDS, Database
from dirac_wms.db.engine import sqlite_file
from dirac_wms.db.installation import Fact
from dirac_wms.db.provenance import database as provenance
from dirac_wms.server.databases import adopt, bring_archive, database_urls, make_private, require_own_job_db
from dirac_wms.server.state import claim_sqlite
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.servers.roles import Services
from dirac_wms.storage.element import StorageElement
from dirac_wms.storage.sandboxes import SandboxStore

log = logging.getLogger(__name__)


@contextlib.contextmanager
def opened_databases(state: Path, settings: ServerSettings) -> Iterator[tuple[Database, Database]]:
    """The Job DB and the Provenance DB, if they are this folder's."""
    logging.getLogger("alembic").setLevel(logging.WARNING)
    urls, shared = database_urls(state, settings), settings.shared_path(state)
    with contextlib.ExitStack() as stack:
        make_private(urls[JOB_DB])
        job_db = Database(urls[JOB_DB], silence_seconds=SERVER_SILENCE_SECONDS)
        stack.callback(job_db.close)
        require_own_job_db(job_db, state, shared)
        if file := sqlite_file(urls[JOB_DB]):
            if not Services(settings.services).are_all:
                raise BadInput("services: a server on SQLite is the only one, so it must run them all")
            stack.enter_context(claim_sqlite(file.resolve()))
        migrations.upgrade(job_db)
        if paused := adopt(job_db, state, shared).get(Fact.PAUSED):
            log.warning(
                "Restored to %s: its jobs are held and no file is deleted until `dirac-wms db resume`", paused
            )
        bring_archive(state, settings, job_db)
        is_own_file = not (settings.database_url or settings.provenance_url)
        archive = open_provenance_db(urls[PROVENANCE_DB], job_db, settings.ignore_lost_archive, is_own_file)
        stack.callback(archive.close)
        yield job_db, archive


def open_provenance_db(
    url: str, job_db: Database | None = None, may_lack_jobs: bool = False, is_own_file: bool = False
) -> Database:
    """A wrong database is refused. One that is out of reach is not: jobs run without it."""
    make_private(url)
    archive = provenance.ProvenanceDb(url, job_db=job_db, may_lack_jobs=may_lack_jobs)
    if job_db and is_own_file:
        # Its schema can wait until it is needed, which saves a short `run` the time.
        with (
            contextlib.closing(Database(url)) as file,
            contextlib.suppress(Unavailable, sa.exc.DatabaseError),
        ):
            provenance.require_own(file, job_db)
    else:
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
