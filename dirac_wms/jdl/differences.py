"""What a mended description changes, which may be its program and its resources but nothing else."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from dirac_wms.core.errors import BadInput
from dirac_wms.core.pacing import paced
from dirac_wms.core.spec import STEPS
from dirac_wms.jdl import names
from dirac_wms.jdl.combined.description import Combined
from dirac_wms.jdl.description import Description
from dirac_wms.jdl.syntax import tree

OF_THE_MERGE = frozenset({"MergeExecutable", "MergeArguments"})
_PROGRAM = (
    *("Executable", "Arguments", "SplitArguments", "JDLArguments", "StdInput"),
    *(*STEPS, "PrologueArguments", "EpilogueArguments"),
    *("Environment", "JDLVariables", "Container", "CustomAttributes"),
    *("InputSandbox", "InputSandboxBaseURI", "UnpackInputSandbox", "InputFile", "NodeFolder"),
)
_LIMITS = ("MinNumberOfProcessors", "MinRAM", "CPUTimeLimit", "ElapsedTimeLimit", "ElapsedTimeWarning")
_MENDABLE = OF_THE_MERGE.union(_PROGRAM, _LIMITS, (each.name for each in names.ATTRIBUTES if each.changeable))
_WAY = "A mend changes only the program and its resources: for anything else, submit a new job"


def changed_attributes(old: Description, new: Description) -> list[str]:
    """Raises BadInput, with its name, for one that a mend can't change."""
    if old.dialect != new.dialect:
        raise BadInput(
            f"the job is in the dialect {old.dialect}, but this JDL in {new.dialect}: add --dialect"
        )
    changed = list(_changes({**old.entries, "Nodes": None}, {**new.entries, "Nodes": None}))
    if "Nodes" in old.entries or "Nodes" in new.entries:
        changed += _changes_of_nodes(old, new)
    for before, after in paced(zip(old.parts, new.parts, strict=True)):
        if before.dialect != after.dialect:
            raise BadInput(f"a node would gain or lose _PARAM_, which changes how it is split. {_WAY}")
        if _kind_of_merge(before) != _kind_of_merge(after):
            raise BadInput(f"a mend can change a MergeExecutable, but can't add or remove one. {_WAY}")
    return list(dict.fromkeys(changed))


def _changes_of_nodes(old: Description, new: Description) -> Iterator[str]:
    # By what each node makes of them, since one attribute can refer to another.
    for before, after in paced(zip(old.parts, new.parts, strict=False)):
        if before.node_names == after.node_names:
            for index in paced(range(len(before.node_names) or 1)):
                yield from _changes(_entries(before, index), _entries(after, index))
    if _frame(old) != _frame(new) or _links(old) != _links(new):
        raise BadInput(f"Nodes differs in its nodes, their order or what they depend on. {_WAY}")


def _entries(description: Description, index: int) -> dict[str, tree.Entry]:
    return {key: field.entry for key, field in description.fields(index).items() if key != "Nodes"}


def _changes(old: Mapping[str, tree.Entry | None], new: Mapping[str, tree.Entry | None]) -> Iterator[str]:
    for key in paced({**old, **new}):
        before, after = old.get(key), new.get(key)
        if not (entry := after or before) or _gist(before) == _gist(after):
            continue
        if not all(_is_mendable(each) for each in (before, after) if each):
            how = "differs from the job's" if before and after else "is new" if after else "is left out"
            raise BadInput(f"{entry.name} {how}. {_WAY}")
        if entry.role != "implied":
            yield key if names.lookup(key) else entry.name


def _gist(entry: tree.Entry | None) -> object:
    return entry and (entry.value, entry.role == "custom", entry.name.lower() == names.ENCODED_ENVIRONMENT)


def _is_mendable(entry: tree.Entry) -> bool:
    known = None if entry.role == "custom" else names.lookup(entry.name)
    return not known or known.name in _MENDABLE or bool(known.unhonoured)


def _links(description: Description) -> object:
    """A node also waits for those whose files its InputSandbox names."""
    return description.before if isinstance(description, Combined) else description.edges


def _frame(description: Description) -> tree.Node | None:
    """Its Nodes without their programs."""

    def strip(node: tree.Node) -> tree.Node:
        if isinstance(node, tree.List):
            return tree.List(tuple(map(strip, node.items)))
        if not isinstance(node, tree.Record):
            return node
        kept = (
            each for each in node.entries if isinstance(each.value, tree.Record) or not _is_mendable(each)
        )
        return tree.Record(
            tuple(replace(each, name=each.name.lower(), value=strip(each.value)) for each in kept)
        )

    nodes = description.entries.get("Nodes")
    return strip(nodes.value) if nodes else None


def _kind_of_merge(description: Description) -> object:
    return description.merge and (description.merge, description.merge_job.has_program)
