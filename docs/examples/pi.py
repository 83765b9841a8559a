#!/usr/bin/env python3
"""Estimates pi from the share of random points in a square that lie inside its circle.

pi.py throw SEED POINTS    writes hits.txt
pi.py sum FILE...          combines such files
"""

import math
import random
import sys
from pathlib import Path


def throw(seed, points):
    uniform = random.Random(seed).random
    hits = sum(uniform() ** 2 + uniform() ** 2 <= 1 for _ in range(points))
    Path("hits.txt").write_text(f"{hits} {points}\n")
    print(f"seed {seed}: {hits} of {points} points are inside")


def combine(files):
    rows = [line.split() for file in files for line in Path(file).read_text().splitlines()]
    hits, points = (sum(int(row[column]) for row in rows) for column in (0, 1))
    share = hits / points
    error = 4 * math.sqrt(share * (1 - share) / points)
    print(f"pi = {4 * share:.4f} +/- {error:.4f}, from {points:,} points")


if __name__ == "__main__":
    if sys.argv[1] == "throw":
        throw(int(sys.argv[2]), int(sys.argv[3]))
    else:
        combine(sys.argv[2:])
