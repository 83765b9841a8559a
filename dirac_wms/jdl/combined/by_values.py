"""Parameters times a split by events or by files: a block for each value."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from dirac_wms.core.limits import BLOCKS
from dirac_wms.jdl import outputs, spelling, values
from dirac_wms.jdl.combined.blocks import (
    BY_FILES,
    Source,
    Within,
    require_fixed_size,
    sample_of,
    seeds_of,
    splitters,
)
from dirac_wms.jdl.fields import Entries, Field, wrong
from dirac_wms.jdl.placeholders import FIRST, Placeholders, Slot, fixed
from dirac_wms.jdl.subjobs import parameters
from dirac_wms.jdl.subjobs.expansion import Expansion
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.source import Warnings

# A split reads these before it has any placeholders, so each gets the value written into it.
_OF_EVENTS = "NbEvents FirstEvent EventsPerJob CPUPerEvent SizePerEvent TargetRunTime TargetOutputSize"
_SETTINGS = (*_OF_EVENTS.split(), "WallTime", "Split", "FilesPerJob", "BytesPerJob")
_OF_SUBJOBS = ("nbevents", "firstevent", "seed", "index")
_OF_FILES = ("InputData", "InputDataQuery")


def is_asked(entries: Entries) -> bool:
    has_values = any("parameters" in parts for parts in parameters.sequences(entries).values())
    return has_values and "Nodes" not in entries and len(splitters(entries)) > 1


def sources(entries: Entries, dialect: str, warnings: Warnings) -> Iterator[Source]:
    asker, split, *others = splitters(entries)
    for third in others:
        cause = f"this can't be combined with both {asker.name} and {split.name}: split by events or by files"
        raise wrong(third, cause)
    require_fixed_size(entries, asker.name)
    sequences = parameters.sequences(entries)
    for name, parts in sequences.items():
        if name in _OF_SUBJOBS:
            cause = f"with {split.name}, %({name})s is each subjob's own: give this sequence another name"
            raise wrong(next(iter(parts.values())), cause)
    expansion = (parameters.glite if dialect == "glite" else parameters.dirac)(entries, warnings)
    count = expansion.count or 1
    if count > BLOCKS:
        cause = f"{asker.name} has {count:,} values, and with {split.name} the limit is {BLOCKS:,}"
        raise asker.place.too_large(cause)
    spelling.check([entries], set(), warnings)
    every = expansion.placeholders
    slots = {name: slot for name in every.names if (slot := every.slot(name)) and slot in expansion.cover}
    has_subfolder = [
        _shares_names(entries, key, expansion, slots, warnings) for key in ("OutputData", "MergeOutputData")
    ]
    listing = [entry for parts in sequences.values() for entry in parts.values()]
    shared = {key: entry for key, entry in entries.items() if not any(entry is each for each in listing)}
    settings = _SETTINGS + _OF_FILES * any(split is entries.get(key) for key in BY_FILES)
    folder_of, seeds = outputs.namer(expansion), seeds_of(sample_of(entries))
    for index, subfolder in enumerate(_subfolders(expansion)):
        context = (index, "%j", ())
        value = {name: fixed(slot.get(context)) for name, slot in slots.items()}
        filled = {key: _filled(shared[key], Placeholders(value)) for key in settings if key in shared}
        leaves, merge = (subfolder * has for has in has_subfolder)
        within = Within({"%(seed)s": seeds[index], **value}, subfolder=leaves, merge_subfolder=merge)
        name = ", ".join(slot.text(context) for slot in expansion.cover)
        yield Source(name, folder_of(context), shared | filled, dialect, within)


def _shares_names(
    entries: Entries, key: str, expansion: Expansion, slots: dict[str, Slot], warnings: Warnings
) -> bool:
    """Whether only a subfolder would set one value's files apart from another's."""
    named = {"OutputPath": entries.get("OutputPath"), "OutputData": entries.get(key)}
    fields = {name: Field(entry, Placeholders(slots)) for name, entry in named.items() if entry}
    if (data := fields.get("OutputData")) and (whole := outputs.whole_names_alike(data)):
        cause = f"{data.name}: every value would write {whole[0]}, so put the value's placeholder in it"
        warnings.refuse(data.entry.place, cause)
    return outputs.subfolder_of_subjobs(fields, expansion, warnings) is not None


def _subfolders(expansion: Expansion) -> list[str]:
    """Never by the index alone, or a later submission could put another value's events beside these."""
    indexes = range(expansion.count or 1)
    plain = ["_".join(slot.text((n, "%j", ())) for slot in expansion.cover) for n in indexes]
    times = Counter(plain)
    return [
        outputs.value_folder(name) if times[name] == 1 else outputs.value_folder(f"{name} at index {index}")
        for index, name in enumerate(plain)
    ]


def _filled(entry: tree.Entry, placeholders: Placeholders) -> tree.Entry:
    if not any(slot.is_fixed for slot in placeholders.slots_in(entry.value)):
        return entry
    source = Field(entry, placeholders)
    if source.kind is values.QUERY:
        return replace(entry, value=source.expression(FIRST))
    items = source.items(FIRST)
    return replace(entry, value=tree.literal(items if source.kind.many else items[0]))
