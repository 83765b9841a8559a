"""The CE type `slurm`."""

from dirac_wms.agents.batch.slurm.system import System

__all__ = ["System"]
