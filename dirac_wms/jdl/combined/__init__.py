"""Campaigns of several blocks: Parameters times a split, and nodes that are split."""
