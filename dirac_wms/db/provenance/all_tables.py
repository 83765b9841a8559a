"""Every table of the Provenance DB."""

from dirac_wms.db.provenance.tables import metadata

__all__ = ["metadata"]
