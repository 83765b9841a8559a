"""The random seed of a subjob. It follows from what the subjob covers, so a retry gets the same one."""

import hashlib
from collections.abc import Callable, Iterable, Iterator

from dirac_wms.jdl.placeholders import Slot

# Seeds run from 1 to this. Pythia takes none above 900,000,000, and this is the last prime below that,
# so first events that are equally far apart never meet before there are this many.
LARGEST = 899_999_963
# Far enough to leave a run of consecutive seeds.
_STRIDE = 556_230_567


def seed_of(number: int) -> int:
    """For a first event, or another number that sets a subjob apart."""
    return number % LARGEST + 1


def seed_slot(number: Callable[[int], int]) -> Slot:
    """`number` takes a subjob's index."""
    return Slot(lambda context: str(seed_of(number(context[0]))), distinct=True)


def spare_seeds(taken: set[int], first_events: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Takes a seed for each subjob, and yields the index and seed of those whose usual one wasn't free."""
    for index, first in first_events:
        spare = first
        while seed_of(spare) in taken:
            spare += _STRIDE
        taken.add(seed_of(spare))
        if spare != first:
            yield index, seed_of(spare)


def consecutive_seeds(sample: object) -> Slot:
    """For subjobs that have no numbers of their own. Another `sample` starts somewhere else."""
    start = start_of(sample)
    return seed_slot(lambda index: start + index)


def start_of(sample: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(sample).encode()).digest()[:8])
