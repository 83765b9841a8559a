"""Pilots as Jobs in one namespace of a Kubernetes cluster."""

from dirac_wms.agents.batch.kubernetes.system import System

__all__ = ["System"]
