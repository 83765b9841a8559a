"""Shares and limits."""

from dirac_wms.api.table import Table

table = Table()
