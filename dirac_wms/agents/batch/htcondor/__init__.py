"""The CE type `htcondor`."""

from dirac_wms.agents.batch.htcondor.system import System

__all__ = ["System"]
