"""The Python API. Only the names below are public, and every fault is a `dirac_wms.core.errors.WmsError`."""

from dirac_wms.client.client import Client
from dirac_wms.client.records import Changes, JobOutput, JobRecord, Listener

__all__ = ["Changes", "Client", "JobOutput", "JobRecord", "Listener"]
