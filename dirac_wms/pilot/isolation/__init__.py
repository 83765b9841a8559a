"""Confines payloads: which method a node has, what a payload is shown, and the launcher that starts it."""
