"""The CE type `gram`."""

from dirac_wms.agents.batch.gram.system import System

__all__ = ["System"]
