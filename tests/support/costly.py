"""Inputs that cost a server much."""

from collections.abc import Iterable

# 3,600 regular expressions, each of which backtracks for tens of milliseconds.
RULES = f'R = regexp("(a+)+$", "{"a" * 20}!"); S = {" || ".join(["R"] * 60)};'
ANY_RULE = " || ".join(["S"] * 60)
BACKTRACKING = f"{RULES} Requirements = {ANY_RULE};"


def listing(texts: Iterable[str]) -> str:
    return "{" + ",".join(f'"{text}"' for text in texts) + "}"
