"""The Python API. Only the names below are public, and every fault is a `dirac_wms.core.errors.WmsError`."""

from dirac_wms.client.client import Client
from dirac_wms.client.records import (
    Changes,
    DataRecord,
    FetchedFile,
    JobOutput,
    JobRecord,
    Listener,
    Progress,
)

__all__ = ["Changes", "Client", "DataRecord", "FetchedFile", "JobOutput", "JobRecord", "Listener", "Progress"]
