"""Finds the known name that another was probably meant to be."""

import difflib
from collections.abc import Collection


def near_name(name: str, known: Collection[str], least_ratio: float = 0.82) -> str:
    """The one of which `name` looks like a misspelling, or "". Case counts.

    `least_ratio` is how alike a short name must be.
    """
    # Short names are often one letter apart by chance, but seldom have the same letters in another order.
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.8 if len(name) > 5 else least_ratio) or [
        each for each in known if each[:1] == name[:1] and sorted(each) == sorted(name)
    ]
    return close[0] if close else ""
