"""Every operation. docs/api.md describes them, and a test keeps it true."""

from dirac_wms.api.operations import agents, data, jobs, sites, tokens
from dirac_wms.api.table import Table

OPERATIONS = Table(jobs.table, data.table, sites.table, tokens.table, agents.table)
