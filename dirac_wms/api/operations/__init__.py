"""Every operation. docs/api.md describes them, and a test keeps it true."""

from dirac_wms.api.operations import agents, jobs, tokens
from dirac_wms.api.table import Table

OPERATIONS = Table(jobs.table, tokens.table, agents.table)
