"""The CE type `custom`."""

from dirac_wms.agents.batch.custom.system import System

__all__ = ["System"]
