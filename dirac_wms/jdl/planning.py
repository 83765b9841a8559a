"""Checks a whole description, and compiles it into jobs."""

import re
from collections import ChainMap
from dataclasses import dataclass, field, replace

from dirac_wms.core.limits import JDL_BYTES, MB
from dirac_wms.jdl import advice, checkpoints, dialects, inputs, names, outputs, places, spelling
from dirac_wms.jdl.classads.expressions import Budget, Closures
from dirac_wms.jdl.combined import split_nodes
from dirac_wms.jdl.combined.blocks import Source, Within
from dirac_wms.jdl.fields import Entries, Field, setting, wrong
from dirac_wms.jdl.job import Fields, Job, NeedsMaker, Position, value_of
from dirac_wms.jdl.placeholders import ARGUMENT, FIRST, Placeholders, Slot
from dirac_wms.jdl.subjobs import graph, merging, nodes, open_ended, parameters, speculation, splits
from dirac_wms.jdl.subjobs.expansion import AS_WRITTEN, EventDivision, Expansion
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.source import Invalid, Place, Warnings, brief
from dirac_wms.jdl.values import flat, written

# Unlike that in a name such as MY_PARAM_FILE.
_LONE_PARAM = re.compile("_PARAM_(?![A-Z])")
_NOT_INHERITED = ("Type", "NodeName", "NodeFolder")
_NODE_DEFAULTS = {"DefaultNodeRetryCount": "RetryCount", "DefaultNodeShallowRetryCount": "ShallowRetryCount"}


@dataclass(frozen=True, slots=True)
class Plan:
    expansion: Expansion
    root: Job  # for a collection or a DAG, what the parent and the merge take from the root
    merge: merging.Merge | None
    lacks_args: bool
    nodes: list[Job] = field(default_factory=list)
    edges: tuple[graph.Edge, ...] = ()
    within: Within | None = None  # for a value or a split node
    blocks: tuple[Source, ...] = ()  # every node, if one is split. Then `nodes` has only the others


def _given(entries: Entries, key: str) -> bool:
    return key in entries and entries[key].value != tree.Text("")


def _expansion(
    entries: Entries,
    dialect: str,
    count: int | None,
    lacks: bool,
    warnings: Warnings,
    division: EventDivision,
) -> Expansion:
    lengths = [
        parts["parameters"] for parts in parameters.sequences(entries).values() if "parameters" in parts
    ]
    by_files = [entries[key] for key in ("Split", "FilesPerJob", "BytesPerJob") if _given(entries, key)]
    by_events = [entries["Splittable"]] if setting(entries, "Splittable") else []
    with_nodes = [entries["Nodes"]] if "Nodes" in entries else []
    askers = [group[0] for group in (with_nodes, lengths, by_events, by_files) if group]
    if len(askers) > 1:
        way = "move it into each node that is to be split" if with_nodes else "split by events or by files"
        raise wrong(askers[1], f"this can't be combined with {askers[0].name}: {way}")
    declared = (setting(entries, "Type") or "").strip().lower()
    if declared in ("collection", "dag") and not with_nodes:
        raise wrong(entries["Type"], f"a {declared} needs Nodes")
    if declared not in ("", "job", "collection", "dag"):
        warnings.add(
            entries["Type"].place, f"Type {brief(declared)} has no effect: a free label is a JobType"
        )
    if with_nodes:
        is_dag = declared == "dag" or (declared != "collection" and isinstance(askers[0].value, tree.Record))
        return Expansion("dag" if is_dag else "collection")
    if lengths:
        return (parameters.glite if dialect == "glite" else parameters.dirac)(entries, warnings)
    if by_events:
        return splits.by_events(entries, count, warnings, division)
    if by_files:
        return splits.by_split(entries, count, lacks, warnings)
    if dialect == "glite" and dialects.job_type(entries) == "parametric":
        raise wrong(entries["JobType"], "a parametric job needs Parameters")
    for user in dialects.mentions(entries, _LONE_PARAM) if dialect == "glite" else ():
        cause = "nothing fills _PARAM_, since there are no Parameters; --dialect dirac keeps it as text"
        warnings.refuse(user.place, cause)
    return Expansion()


def _with_split_arguments(entries: Entries) -> tree.Entry:
    """AliEn puts SplitArguments after Arguments."""
    lines = [entries[key] for key in ("Arguments", "SplitArguments") if key in entries]
    if isinstance(lines[0].value, tree.List) and len(lines) > 1:
        raise wrong(lines[0], "with SplitArguments, this must be a string")
    try:
        text = " ".join(filter(None, (written(item) for line in lines for item in flat(line.value))))
    except Invalid as cause:
        raise wrong(lines[0], cause) from None
    return tree.Entry("Arguments", tree.Text(text), lines[-1].place)


def _compile(entries: Entries, placeholders: Placeholders, lacks_args: bool) -> dict[str, Field]:
    fields = {key: Field(entry, placeholders, lacks_args) for key, entry in entries.items()}
    filled = 0
    for source in fields.values():
        filled += sum(slot.longest for slot in source.slots)
        if filled > JDL_BYTES:
            raise source.entry.place.too_large(
                f"with its placeholders filled, a job is over {JDL_BYTES // MB} MB"
            )
    return fields


def _check_executable(fields: Fields, place: Place, whose: str) -> None:
    if "Executable" not in fields:
        raise place.error(f"{whose} has no Executable")
    if not value_of(fields, "Executable"):
        raise wrong(fields["Executable"].entry, "it is empty")


def plan(
    entries: Entries,
    start: Place,
    dialect: str,
    warnings: Warnings,
    count: int | None = None,
    translate: nodes.Translate = dict,
    within: Within | None = None,
    division: EventDivision = AS_WRITTEN,
) -> Plan:
    """Raises JdlError unless every constant value, and those of the first and last subjob, are right."""
    # AliEn records in JDLArguments that the arguments were filled, so a `$1` that is left came from one.
    lacks_args = (
        dialect == "alien" and "JDLArguments" not in entries and any(dialects.mentions(entries, ARGUMENT))
    )
    expansion = _expansion(entries, dialect, count, lacks_args, warnings, division)
    entries = splits.with_own_events(entries, division)
    if within:
        # A sequence that is called Seed is the user's own.
        slots = {
            n: s for n, s in within.slots.items() if expansion.placeholders.slot(n) not in expansion.cover
        }
        expansion = replace(expansion, placeholders=expansion.placeholders.with_slots(slots))
    open_ended.check(entries, expansion, lacks_args, warnings)
    fields = _compile(entries, expansion.placeholders, lacks_args)
    if "SplitArguments" in entries and expansion.kind in ("production", "files"):
        fields["Arguments"] = Field(_with_split_arguments(entries), expansion.placeholders)
    if "Nodes" not in entries:
        _check_executable(fields, start, "this job")
        places.check(fields)
        speculation.check(entries, expansion.kind, [fields], lacks_args)
        checkpoints.check(fields)
    is_split = expansion.kind not in ("job", "collection", "dag")
    of_subjobs = (source for key, source in fields.items() if key not in merging.ATTRIBUTES)
    if "Nodes" not in entries:
        advice.on_placeholders(of_subjobs, is_split, warnings)
    inputs.check_known_in_advance(fields, expansion.kind == "files" or bool(expansion.room))
    merge = merging.merge_of(entries, fields, expansion, lacks_args, warnings)
    budget = Budget()
    closures = Closures(dialect == "alien", budget, warnings)
    subfolder = outputs.subfolder_of_subjobs(fields, expansion, warnings)
    around = within or Within()
    position = replace(around.position, events=expansion.events)
    root = _job(fields, position, closures, outputs.below(around.subfolder, subfolder))
    if merge and within:
        merge.place(position, within.merge_subfolder)
    result = Plan(expansion, root, merge, lacks_args, within=within)
    for index in sorted({0, (expansion.count or 1) - 1}):
        root.needs.get(index)
        _check_fields(fields, index)
    if "Nodes" in entries:
        return _with_nodes(result, entries, dialect, translate, closures, budget, warnings)
    inputs.check_list(fields, warnings)
    advice.on_names([entries], expansion.kind, dialect, warnings)
    if not within:
        spelling.check([entries], set(), warnings)
    return result


def _job(fields: Fields, position: Position, closures: Closures, subfolder: Slot | None) -> Job:
    expected_seconds = position.events.expected_seconds if position.events else 0
    needs = NeedsMaker(fields, closures.of(fields, FIRST), closures.alien, expected_seconds)
    return Job(fields, needs, position, subfolder)


def _inherited(root: Fields) -> dict[str, Field]:
    fields = {}
    for key, source in root.items():
        known = None if source.entry.role else names.lookup(key)
        if key not in _NOT_INHERITED and not (known and known.whole_submission):
            fields[key] = source
    for default, key in _NODE_DEFAULTS.items():
        if default in root:
            fields[key] = Field(replace(root[default].entry, name=key), Placeholders())
    return fields


def _with_nodes(
    base: Plan,
    entries: Entries,
    dialect: str,
    translate: nodes.Translate,
    closures: Closures,
    budget: Budget,
    warnings: Warnings,
) -> Plan:
    members, dependencies = nodes.members(entries, translate, warnings)
    references = nodes.References(entries, members, budget)
    inherited = _inherited(base.root.fields)
    for member in members:
        references.resolve(member)
    split = split_nodes.find(entries, members, base.merge is not None)
    all_fields: list[Fields] = []
    for number, member in enumerate(members):
        if number in split:
            all_fields.append(split_nodes.written_names(inherited, member))
            continue
        own = _compile(member.entries, base.expansion.placeholders, base.lacks_args)
        inputs.check_known_in_advance(own, is_split_later=False)
        _check_fields(own, 0)
        advice.on_placeholders(own.values(), False, warnings)
        merging.merge_of(member.entries, own, Expansion(), base.lacks_args, warnings)
        all_fields.append(ChainMap(own, inherited))
        _check_executable(all_fields[-1], member.place, f"the node {member.name}")
        places.check(all_fields[-1])
        checkpoints.check(all_fields[-1])
        inputs.check_list(all_fields[-1], warnings)
    speculation.check(entries, base.expansion.kind, all_fields, base.lacks_args)
    edges = graph.edges(members, dependencies, references.index_of, budget)
    # A split node fills the placeholders of what it inherits.
    plain = [member for number, member in enumerate(members) if number not in split]
    for key, source in base.root.fields.items():
        is_only_for_split = split and key in inherited and all(key in member.entries for member in plain)
        if key not in merging.ATTRIBUTES and not is_only_for_split:
            advice.on_placeholders([source], False, warnings)
    subfolders = outputs.subfolders_of_nodes(
        [member.name for member in members], all_fields, budget, warnings
    )
    placed = [
        (Position(None, each.name, each.folder, tuple(dict.fromkeys(each.inputs)), each.borrowed), subfolder)
        for each, subfolder in zip(members, subfolders, strict=True)
    ]
    jobs = [
        _job(all_fields[number], position, closures, subfolder)
        for number, (position, subfolder) in enumerate(placed)
        if number not in split
    ]
    kind = "dag" if edges else base.expansion.kind
    groups = [entries, *(member.entries for member in members)]
    advice.on_names(
        [{} if n - 1 in split else each for n, each in enumerate(groups)], kind, dialect, warnings
    )
    spelling.check(groups, references.used, warnings)
    if base.merge:
        base.merge.note_nodes(all_fields)
    blocks = split_nodes.sources(entries, inherited, members, placed, split, dialect) if split else ()
    return replace(base, expansion=Expansion(kind, len(jobs)), nodes=jobs, edges=edges, blocks=blocks)


def _check_fields(fields: Fields, index: int) -> None:
    for source in fields.values():
        if source.is_converted:
            source.get((index, "%j", ()))
