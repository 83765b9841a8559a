"""Shares and limits."""
