"""The CE type `sge`."""

from dirac_wms.agents.batch.sge.system import System

__all__ = ["System"]
