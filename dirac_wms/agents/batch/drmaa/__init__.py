"""The CE type `drmaa`."""

from dirac_wms.agents.batch.drmaa.system import System

__all__ = ["System"]
