"""Seeing into and steering running jobs."""

from dirac_wms.api.table import Table

table = Table()
