#!/usr/bin/env python3
"""Estimates pi from the share of random points in a square that lie inside its circle.

pi.py throw FIRST COUNT    writes hits.txt for these events
pi.py merge                adds up the hits.txt in $DIRAC_WMS_INPUT_LIST, and writes the estimate to pi.txt
"""

import hashlib
import math
import os
import struct
import sys
from pathlib import Path


def is_hit(event):
    # The point comes from the event's number alone, so it is the same in whichever subjob it falls.
    x, y = struct.unpack("<II", hashlib.blake2s(b"%d" % event, digest_size=8).digest())
    return x * x + y * y < 1 << 64


def throw(first, points):
    hits = sum(map(is_hit, range(first, first + points)))
    Path("hits.txt").write_text(f"{hits} {points}\n")
    print(f"from event {first}: {hits} of {points} points are inside")


def merge():
    inputs = map(Path, Path(os.environ["DIRAC_WMS_INPUT_LIST"]).read_text().splitlines())
    rows = [path.read_text().split() for path in inputs if path.name == "hits.txt"]
    hits, points = (sum(int(row[column]) for row in rows) for column in (0, 1))
    # The sums are written as a subjob's are, so that a merge can be the input of another (MergeAssociative).
    Path("hits.txt").write_text(f"{hits} {points}\n")
    share = hits / points
    error = 4 * math.sqrt(share * (1 - share) / points)
    Path("pi.txt").write_text(f"pi = {4 * share:.4f} +/- {error:.4f}, from {points:,} points\n")


if __name__ == "__main__":
    if sys.argv[1] == "throw":
        throw(int(sys.argv[2]), int(sys.argv[3]))
    else:
        merge()
