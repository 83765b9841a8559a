"""The random seed of a subjob. It follows from what the subjob covers, so a retry gets the same one."""

import hashlib
from collections.abc import Callable

from dirac_wms.jdl.placeholders import Slot

# Seeds run from 1 to this. Pythia takes none above 900,000,000, and this is the last prime below that,
# so first events that are equally far apart never meet before there are this many.
LARGEST = 899_999_963


def seed_of(number: int) -> int:
    """For a first event, or another number that sets a subjob apart."""
    return number % LARGEST + 1


def seed_slot(number: Callable[[int], int]) -> Slot:
    """`number` takes a subjob's index."""
    return Slot(lambda context: str(seed_of(number(context[0]))), distinct=True)


def consecutive_seeds(sample: object) -> Slot:
    """For subjobs that have no numbers of their own. Another `sample` starts somewhere else."""
    start = start_of(sample)
    return seed_slot(lambda index: start + index)


def start_of(sample: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(sample).encode()).digest()[:8])
