"""Enlarges MariaDB's files of tables that are rebuilt while the server runs. See db/tablespaces.py."""

import contextlib

from dirac_wms.core.errors import Unavailable
from dirac_wms.db.database import Database
from dirac_wms.db.installation import is_being_backed_up
from dirac_wms.db.migrations import mend_files
from dirac_wms.db.provenance import all_tables as provenance_tables
from dirac_wms.db.tables import all_tables


def mend_tables(job_db: Database, archive: Database) -> bool:
    """A background duty. It waits for a backup, since no table can be altered under its snapshot."""
    if not job_db.read(is_being_backed_up):
        mend_files(job_db, all_tables.metadata)
        if archive.url.get_backend_name() != "sqlite":
            with contextlib.suppress(Unavailable):  # the Job Monitor reports that
                mend_files(archive, provenance_tables.metadata)
    return False
