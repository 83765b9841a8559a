"""Pilots' files and logs."""
