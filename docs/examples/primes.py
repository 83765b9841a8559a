#!/usr/bin/env python3
"""Prints how many primes each block of numbers has, and can stop after any block."""

import math
import signal
import sys
from pathlib import Path

BLOCK, BLOCKS, BLOCKS_A_CHECKPOINT = 10_000, 6, 2
state, must_leave = Path("next-block"), []
signal.signal(signal.SIGTERM, lambda *_: must_leave.append(True))

for block in range(int(state.read_text()) if state.exists() else 0, BLOCKS):
    numbers = range(max(2, block * BLOCK), (block + 1) * BLOCK)
    print(block, sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in numbers))
    if must_leave or (block + 1) % BLOCKS_A_CHECKPOINT == 0:
        state.write_text(str(block + 1))
        sys.exit(85)
