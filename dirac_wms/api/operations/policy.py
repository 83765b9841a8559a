"""Policies and quarantined nodes."""

from dirac_wms.api.table import Table

table = Table()
