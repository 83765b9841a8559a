"""Why a job waits."""

from dirac_wms.api.table import Table

table = Table()
