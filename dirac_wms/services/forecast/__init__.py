"""Looks at a running campaign's subjobs, to name its stragglers and estimate its time left."""
