"""The CE type `arc`."""

from dirac_wms.agents.batch.arc.system import System

__all__ = ["System"]
