"""An HTCondor-CE, reached with a token through HTCondor's Python bindings."""

from dirac_wms.agents.batch.htcondor_ce.system import System

__all__ = ["System"]
