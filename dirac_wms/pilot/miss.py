"""Why one place didn't give or take a file."""

from __future__ import annotations


class Miss(Exception):
    """It says nothing of the file there, and trying again at once won't help. `str` gives the cause."""


class Hiccup(Miss):
    """Another try may work."""


class BadCopy(Miss):
    """The place surely lacks the file, or holds other bytes."""
