"""Archiving, expiry and retention."""
