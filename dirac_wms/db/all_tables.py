"""Every table of the Job DB."""

from dirac_wms.db import (  # noqa: F401 - each adds its tables to the metadata
    archive_tables,
    audit_tables,
    census_tables,
    data_tables,
    live_tables,
    notice_tables,
    policy_tables,
    portal_tables,
    server_tables,
    session_tables,
    share_tables,
    startup_tables,
    tables,
)
from dirac_wms.db.schema import metadata

__all__ = ["metadata"]
