"""Saves a payload's checkpoints, and puts the last one back."""
