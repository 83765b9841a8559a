"""The nodes of a collection or a DAG that are split themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from dirac_wms.core.limits import BLOCKS
from dirac_wms.jdl import dialects, names, outputs, values
from dirac_wms.jdl.combined.blocks import (
    Source,
    Within,
    require_fixed_size,
    sample_of,
    seeds_of,
    splitters,
)
from dirac_wms.jdl.fields import Entries, Field, wrong
from dirac_wms.jdl.job import Fields, Position
from dirac_wms.jdl.placeholders import FIRST, Placeholders, Slot
from dirac_wms.jdl.subjobs.nodes import OF_SPLIT_NODES, Member
from dirac_wms.jdl.syntax import tree

_OF_THE_GRAPH = ("Nodes", "Dependencies", "DefaultNodeRetryCount", "DefaultNodeShallowRetryCount")


def find(root: Entries, members: Sequence[Member], is_merged: bool) -> set[int]:
    """Those that are split. Raises JdlError for what can't be combined with that."""
    found: set[int] = set()
    for number, member in enumerate(members):
        if not (askers := splitters(member.entries)):
            continue
        if len(askers) > 1:
            cause = f"in a node, this can't be combined with {askers[0].name}: write a node for each value"
            raise wrong(askers[1], cause)
        if is_merged:
            merge = next(root[key] for key in ("Merge", "MergeExecutable") if key in root)
            cause = f"a merge of all the nodes can't be combined with {askers[0].name} in {member.name}"
            raise wrong(merge, f"{cause}: move it into that node, or add a last node that joins the results")
        if len(members) > BLOCKS:
            cause = (
                f"there are {len(members):,} Nodes, and with {askers[0].name} in one the limit is {BLOCKS:,}"
            )
            raise askers[0].place.too_large(cause)
        require_fixed_size(root | member.entries, "Nodes")
        found.add(number)
    return found


def written_names(inherited: Fields, member: Member) -> Fields:
    """Its subjobs' and its merge's names, with the placeholders as text, to compare with other nodes'."""
    entries = {key: inherited[key].entry for key in ("OutputPath", "OutputData") if key in inherited}
    entries |= member.entries
    fields = {key: Field(entries[key], Placeholders()) for key in ("OutputPath",) if key in entries}
    if data := [entries[key] for key in ("OutputData", "MergeOutputData") if key in entries]:
        items = tuple(item for entry in data for item in values.flat(entry.value))
        fields["OutputData"] = Field(replace(data[0], value=tree.List(items)), Placeholders())
    return fields


def sources(
    root: Entries,
    inherited: Fields,
    members: Sequence[Member],
    places: Sequence[tuple[Position, Slot | None]],
    split: set[int],
    dialect: str,
) -> tuple[Source, ...]:
    """One for every node. `places` has each one's position and subfolder."""
    own = {number: _entries(root, inherited, members[number]) for number in sorted(split)}
    seeds = seeds_of([(members[number].name, sample_of(entries)) for number, entries in own.items()])
    found = []
    for number, (member, (position, slot)) in enumerate(zip(members, places, strict=True)):
        within, subfolder = None, slot.text(FIRST) if slot else ""
        if number in split:
            taken = frozenset(inherited.keys() - member.entries.keys())
            within = Within({"%(seed)s": seeds[number]}, position, taken, subfolder, subfolder)
        entries, folder = own.get(number, {}), outputs.folder_name(member.name)
        found.append(Source(member.name, folder, entries, _dialect(entries, dialect), within))
    return tuple(found)


def _entries(root: Entries, inherited: Mapping[str, Field], member: Member) -> Entries:
    """What the node would say if it were a campaign of its own."""
    known = ((key, entry, names.lookup(key)) for key, entry in root.items() if not entry.role)
    whole = {
        key: entry
        for key, entry, each in known
        if each and each.whole_submission and each.name not in (*OF_SPLIT_NODES, *_OF_THE_GRAPH)
    }
    return whole | {key: source.entry for key, source in inherited.items()} | member.entries


def _dialect(entries: Entries, dialect: str) -> str:
    """Nodes alone make a file gLite's, which must not leave `%s` unfilled."""
    if dialect != "glite" or any(dialects.mentions(entries, dialects.GLITE_PLACEHOLDER)):
        return dialect
    return "dirac"
