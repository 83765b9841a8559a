"""Moves files between this machine and the server: sandboxes, output and catalogue files."""
