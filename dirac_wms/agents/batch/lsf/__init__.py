"""The CE type `lsf`."""

from dirac_wms.agents.batch.lsf.system import System

__all__ = ["System"]
