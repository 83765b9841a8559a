"""What a description expands to: how many subjobs, and what fills their placeholders."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from dirac_wms.core.campaigns.splitting import Cut, EventRange, Extension
from dirac_wms.core.limits import SUBJOBS
from dirac_wms.jdl.placeholders import Placeholders, Slot
from dirac_wms.jdl.syntax import tree


class FileSplit(NamedTuple):
    """How the server groups input files into subjobs. 0 is no bound."""

    input_data: tuple[str, ...]
    files_per_job: int
    bytes_per_job: int
    query: str = ""
    is_open: bool = False  # it takes files as they arrive
    wait_seconds: int = 0  # after which a group that isn't full then goes


@dataclass(frozen=True, slots=True)
class Events:
    total: int
    range_of: Callable[[int], EventRange]
    count_within: Callable[[int], int]
    expected_seconds: int
    span: EventRange  # all of its events
    sample: EventRange  # with those of the campaigns that it extends
    seed_of: Callable[[int], int]
    cut: Cut | None = None  # only if it is sized by measurement


class EventDivision(NamedTuple):
    """What the server adds to the JDL of a split by events."""

    cut: Cut | None = None
    extension: Extension | None = None


AS_WRITTEN = EventDivision()


@dataclass(frozen=True, slots=True)
class Expansion:
    kind: str = "job"
    count: int | None = 1
    placeholders: Placeholders = field(default_factory=Placeholders)
    events: Events | None = None
    file_split: FileSplit | None = None
    # What each subjob covers: its first event, its counter, or the values of its parameters.
    cover: tuple[Slot, ...] = ()
    room: int = 0  # the most subjobs that it may come to have, if it gains them while it runs


INDEX = Slot(lambda context: str(context[0]), distinct=True)


def subjob_slots(count: int | None, seed: Slot, first: int = 0) -> dict[str, Slot]:
    """What any split fills. `%n` is the index, which starts at `first`, padded to the width of the last."""
    width = len(str(first + (count or 1) - 1))
    padded = Slot(lambda context: str(first + context[0]).zfill(width), distinct=True)
    index = Slot(lambda context: str(first + context[0]), distinct=True) if first else INDEX
    return {"%n": padded, "%(index)s": index, "%(seed)s": seed}


def checked_count(count: int, entry: tree.Entry) -> int:
    if count > SUBJOBS:
        raise entry.place.too_large(f"{entry.name} makes {count} subjobs, and the limit is {SUBJOBS}")
    if count < 1:
        raise entry.place.error(f"{entry.name} makes no subjobs")
    return count
