"""Campaigns that gain subjobs while they run."""
