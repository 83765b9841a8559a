"""Long work as a generator, so that a shared thread can do a little at a time, and drop it after a kill.

It yields what it has just cost, in steps of `pace`, and never while a transaction is open.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Protocol, TypeVar

from dirac_wms.core.pacing import pace
from dirac_wms.db.database import Transaction, chunks

T = TypeVar("T")
K = TypeVar("K")
Steps = Generator[int, None, T]

QUERY_COST = 50
CHUNK = 500
# Some milliseconds.
_SLICE_COST = 2000


class Read(Protocol):
    """Runs a query in a transaction, as `JobDb.read` does."""

    def __call__(self, work: Callable[[Transaction], T], /) -> T: ...


def within(tx: Transaction) -> Read:
    def read(work: Callable[[Transaction], T], /) -> T:
        return work(tx)

    return read


def in_slices(steps: Steps[T]) -> Generator[None, None, T]:
    """For a shared thread. Short work finishes in one call."""
    spent = 0
    while True:
        try:
            cost = next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
        pace(cost)
        if (spent := spent + cost) >= _SLICE_COST:
            spent = 0
            yield


def of_slices(slices: Generator[None, None, T]) -> Steps[T]:
    """The reverse of `in_slices`."""
    try:
        while True:
            next(slices)
            yield _SLICE_COST
    except StopIteration as end:
        result: T = end.value
        return result


def at_once(steps: Steps[T]) -> T:
    """For a request's own thread, which gives way to other owners as it goes."""
    try:
        while True:
            pace(next(steps))
    except StopIteration as end:
        result: T = end.value
        return result


def read_chunks(
    read: Read, query: Callable[[Transaction, Sequence[K]], Iterable[T]], keys: Sequence[K], size: int = 0
) -> Steps[list[T]]:
    found: list[T] = []
    for some in chunks(keys, size or CHUNK):
        rows = read(lambda tx: list(query(tx, some)))  # noqa: B023
        found += rows
        yield QUERY_COST + len(some) + len(rows)
    return found


def selected(keep: Callable[[T], object], items: Sequence[T]) -> Steps[list[T]]:
    found: list[T] = []
    for some in chunks(items, CHUNK):
        found += filter(keep, some)
        yield len(some) // 2
    return found
