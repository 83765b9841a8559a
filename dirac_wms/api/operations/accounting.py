"""Accounting and provenance."""

from dirac_wms.api.table import Table

table = Table()
