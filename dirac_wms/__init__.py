"""A pull-based pilot-job workload manager for scientific computing."""

__version__ = "0.1.0"
