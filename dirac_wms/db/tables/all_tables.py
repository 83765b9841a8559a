"""Every table of the Job DB."""

from dirac_wms.db.schema import metadata

__all__ = ["metadata"]
