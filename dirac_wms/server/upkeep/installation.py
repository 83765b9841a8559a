"""One server's databases and folders, as its settings name them."""

import contextlib
import getpass
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, NotFound
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db.backup.kinds import JOB_DB, PROVENANCE_DB, DatabaseKind
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.engine import parse_url, sqlite_file
from dirac_wms.db.provenance.database import require_own, require_whole
from dirac_wms.server.databases import (
    archive_left_in,
    database_urls,
    make_private,
    read_record,
    require_own_job_db,
)
from dirac_wms.server.sharing import require_no_other_server
from dirac_wms.server.state import claim_folder
from dirac_wms.services.auth.audit import enter
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.storage.element import StorageElement
from dirac_wms.storage.elements import open_elements

Databases = dict[DatabaseKind, Database]


@contextlib.contextmanager
def opened(urls: dict[DatabaseKind, str]) -> Iterator[Databases]:
    logging.getLogger("alembic").setLevel(logging.WARNING)
    _require_apart(urls)
    with contextlib.ExitStack() as stack:
        databases = {}
        for kind, url in urls.items():
            database = databases[kind] = stack.enter_context(contextlib.closing(Database(url)))
            make_private(url)
            try:
                database.read(kind.revision)
            except sa.exc.DatabaseError as error:
                raise BadInput(f"{database.url} can't be opened: {error.orig}") from None
        yield databases


def _require_apart(urls: dict[DatabaseKind, str]) -> None:
    if len({parse_url(url) for url in urls.values()}) < len(urls):
        raise BadInput("the Job DB and the Provenance DB each need a database of their own")


def record(tx: Transaction, action: str, **arguments: object) -> None:
    """An entry in the audit trail, for the account that runs the command."""
    try:
        account = getpass.getuser()
    except (KeyError, OSError):
        account = f"uid{os.getuid()}"
    enter(tx, Caller(Role.OPERATOR, account), action, arguments, "done")


@dataclass(frozen=True)
class Installation:
    state: Path
    settings: ServerSettings

    @property
    def shared(self) -> Path:
        return self.settings.shared_path(self.state)

    @property
    def sandboxes(self) -> Path:
        return self.settings.sandbox_path(self.state)

    @property
    def data(self) -> Path:
        return self.shared / "data"

    @property
    def urls(self) -> dict[DatabaseKind, str]:
        return database_urls(self.state, self.settings)

    def elements(self) -> dict[str, StorageElement]:
        return open_elements(self.settings.storage_elements, self.data)

    @contextlib.contextmanager
    def existing(self, alone: bool) -> Iterator[Databases]:
        """Refuses databases that aren't this folder's. With `alone`, no server may be running."""
        urls = self.urls
        if not self.state.is_dir():
            raise NotFound(f"there is no state folder {self.state}")
        known = read_record(self.state)
        absent = NotFound(
            f"there is no Job DB in {parse_url(urls[JOB_DB])}: give the server's own --state and settings"
            + (f", by which it is in {known.database}" if known else "")
        )
        if (path := sqlite_file(urls[JOB_DB])) and not path.exists():
            raise absent
        with contextlib.ExitStack() as stack:
            if alone:
                stack.enter_context(claim_folder(self.state))
            job_db = stack.enter_context(opened({JOB_DB: urls[JOB_DB]}))[JOB_DB]
            if not job_db.read(JOB_DB.revision):
                raise absent
            require_own_job_db(job_db, self.state, self.shared)
            if alone:
                require_no_other_server(job_db, self.state)
            _require_apart(urls)
            url = archive_left_in(self.state, self.settings, job_db) or urls[PROVENANCE_DB]
            archive = stack.enter_context(opened({PROVENANCE_DB: url}))[PROVENANCE_DB]
            require_own(archive, job_db)
            if not self.settings.ignore_lost_archive:
                # Or backups without the archive would take the places of those that have it.
                require_whole(archive, job_db)
            yield {JOB_DB: job_db, PROVENANCE_DB: archive}
