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
from dirac_wms.db.copying import UNFINISHED
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.engine import file_url, parse_url
from dirac_wms.db.kinds import JOB_DB, KINDS, PROVENANCE_DB, Kind
from dirac_wms.db.provenance.database import require_whole
from dirac_wms.server.sharing import require_no_other_server
from dirac_wms.server.state import claim_folder
from dirac_wms.services.audit import enter
from dirac_wms.services.settings import ServerSettings

Databases = dict[Kind, Database]


@contextlib.contextmanager
def opened(urls: dict[Kind, str]) -> Iterator[Databases]:
    logging.getLogger("alembic").setLevel(logging.WARNING)
    if len({parse_url(url) for url in urls.values()}) < len(urls):
        raise BadInput("the Job DB and the Provenance DB each need a database of their own")
    with contextlib.ExitStack() as stack:
        databases = {}
        for kind, url in urls.items():
            database = databases[kind] = stack.enter_context(contextlib.closing(Database(url)))
            if path := sqlite_file(url):
                # It holds users' output. A touch would also drop this process's locks on a file that is open.
                with contextlib.suppress(FileExistsError):
                    path.touch(mode=0o600, exist_ok=False)
            try:
                database.read(kind.revision)
            except sa.exc.DatabaseError as error:
                raise BadInput(f"{database.url} can't be opened: {error.orig}") from None
        yield databases


def sqlite_file(url: str) -> Path | None:
    parsed = parse_url(url)
    return Path(parsed.database or "") if parsed.get_backend_name() == "sqlite" else None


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
    def sandboxes(self) -> Path:
        return self.settings.sandbox_path(self.state)

    @property
    def urls(self) -> dict[Kind, str]:
        given = (self.settings.database_url, self.settings.provenance_url)
        return {
            kind: url or file_url(self.state / kind.file_name) for kind, url in zip(KINDS, given, strict=True)
        }

    @contextlib.contextmanager
    def existing(self, alone: bool) -> Iterator[Databases]:
        """Refuses to make a Job DB where a path is mistyped. With `alone`, no server may be running."""
        url = self.urls[JOB_DB]
        absent = NotFound(
            f"there is no Job DB in {parse_url(url)}: give the server's own --state and settings"
        )
        if not self.state.is_dir():
            raise NotFound(f"there is no state folder {self.state}")
        if (path := sqlite_file(url)) and not path.exists():
            raise absent
        with claim_folder(self.state) if alone else contextlib.nullcontext(), opened(self.urls) as databases:
            revision = databases[JOB_DB].read(JOB_DB.revision)
            if revision == UNFINISHED:
                raise BadInput(f"{parse_url(url)} holds only part of a copy or a restore: run that again")
            if not revision:
                raise absent
            if alone:
                require_no_other_server(databases[JOB_DB], self.state)
            if not self.settings.ignore_lost_archive:
                # Or backups without the archive would take the places of those that have it.
                require_whole(databases[PROVENANCE_DB], databases[JOB_DB])
            yield databases
