"""Seeing into and steering running jobs."""
