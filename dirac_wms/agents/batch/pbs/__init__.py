"""The CE type `pbs`."""

from dirac_wms.agents.batch.pbs.system import System

__all__ = ["System"]
