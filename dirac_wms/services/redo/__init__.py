"""Redoing jobs in place, with everything that was made from their results."""
