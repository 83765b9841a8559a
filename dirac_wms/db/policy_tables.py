"""Policies, lessons and quarantines."""
