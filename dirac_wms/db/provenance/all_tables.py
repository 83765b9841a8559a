"""Every table of the Provenance DB."""

from dirac_wms.db.provenance import usage_tables
from dirac_wms.db.provenance.tables import metadata

__all__ = ["metadata", "usage_tables"]
