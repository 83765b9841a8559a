"""One value's or one node's share of a campaign, which is planned as if it were a campaign of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dirac_wms.core.limits import BLOCKS
from dirac_wms.jdl.fields import Entries, setting, texts_of, wrong
from dirac_wms.jdl.job import Position
from dirac_wms.jdl.placeholders import Slot
from dirac_wms.jdl.subjobs import parameters, seeds
from dirac_wms.jdl.syntax import tree

# Each block has so many consecutive seeds, so that no two subjobs of a campaign share one.
MOST_SUBJOBS = seeds.LARGEST // BLOCKS
BY_FILES = ("Split", "FilesPerJob", "BytesPerJob")


@dataclass(frozen=True, slots=True)
class Within:
    """What a block has from the description around it."""

    slots: Mapping[str, Slot] = field(default_factory=dict)  # its seeds, and its value
    position: Position = field(default_factory=Position)
    inherited: frozenset[str] = frozenset()  # the attributes that a node has from the root
    # Below OutputPath, for the subjobs and for the merge, unless their names tell the blocks apart.
    subfolder: str = ""
    merge_subfolder: str = ""


class Source(NamedTuple):
    name: str  # the value, or the node's name
    folder: str  # that `output` makes for it
    entries: Entries
    dialect: str
    within: Within | None  # None for a node that isn't split


def splitters(entries: Entries) -> list[tree.Entry]:
    """One attribute for each way in which these ask for subjobs. Parameters comes first."""
    lengths = [each["parameters"] for each in parameters.sequences(entries).values() if "parameters" in each]
    by_events = [entries["Splittable"]] if setting(entries, "Splittable") else []
    by_files = [entries[key] for key in BY_FILES if key in entries and entries[key].value != tree.Text("")]
    return [group[0] for group in (lengths, by_events, by_files) if group]


def require_fixed_size(entries: Entries, other: str) -> None:
    """A campaign that grows has only one block. `other` is the attribute that makes several."""
    if any(text.lower() not in ("false", "no", "n", "0") for text in texts_of(entries.get("OpenEnded"))):
        raise wrong(
            entries["OpenEnded"], f"this can't be combined with {other}: submit an open campaign for each"
        )
    sizes = (texts_of(entries.get(key)) for key in ("EventsPerJob", "CPUPerEvent"))
    if setting(entries, "Splittable") and not any(sizes):
        cause = f"with {other}, subjobs can't be sized by measurement: give EventsPerJob or CPUPerEvent"
        raise wrong(entries["Splittable"], cause)


def seeds_of(sample: object) -> list[Slot]:
    """For each block. `sample` is what the JDL says of the work, so that other work has other seeds."""
    start = seeds.start_of(sample)
    firsts = range(start, start + BLOCKS * MOST_SUBJOBS, MOST_SUBJOBS)
    return [seeds.seed_slot(first.__add__) for first in firsts]


def sample_of(entries: Entries) -> list[tuple[str, str]]:
    keys = ("FirstEvent", "InputData", "InputDataQuery", "Split")
    listing = [entry for parts in parameters.sequences(entries).values() for entry in parts.values()]
    chosen = (key for key, entry in entries.items() if key in keys or any(entry is each for each in listing))
    return sorted((key, tree.show(entries[key].value)) for key in chosen)
