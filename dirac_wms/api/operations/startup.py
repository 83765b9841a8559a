"""Pilots' start-up files and logs."""

from dirac_wms.api.table import Table

table = Table()
