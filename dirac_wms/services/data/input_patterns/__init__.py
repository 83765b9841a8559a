"""Resolves the patterns in InputData, at a time when the job is sure to get all of its input."""
