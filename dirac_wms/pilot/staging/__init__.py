"""Brings an attempt's inputs to the worker, and takes its outputs away."""
