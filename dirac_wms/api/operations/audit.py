"""The audit trail."""

from dirac_wms.api.table import Table

table = Table()
