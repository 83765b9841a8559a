"""CEs in pilot mode: the agent's own machine, and batch systems."""
