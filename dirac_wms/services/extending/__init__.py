"""Adds events to a sample."""
