"""The nodes of a collection or a DAG: their attributes, and their references to the root and each other."""

from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from dirac_wms.core.limits import JDL_NESTING
from dirac_wms.core.spec import NodeOutput
from dirac_wms.jdl import names, values
from dirac_wms.jdl.classads.expressions import Budget
from dirac_wms.jdl.fields import Entries, by_key, setting, wrong
from dirac_wms.jdl.subjobs import merging
from dirac_wms.jdl.subjobs.expansion import checked_count
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.parser import TOO_DEEP, meaning
from dirac_wms.jdl.syntax.source import Invalid, Place, Warnings, brief

_NODE_SPELLINGS = {"node_retry_count": "RetryCount", "node_shallow_retry_count": "ShallowRetryCount"}
# A node may have these for a split and a merge of its own. It never inherits them.
OF_SPLIT_NODES = (
    *("Parameters", "ParameterStart", "ParameterStep", "ParameterFactor"),
    *("Split", "SplitArguments", "FilesPerJob", "BytesPerJob"),
    *("Splittable", "FirstEvent", "EventsPerJob", "TargetRunTime", "TargetOutputSize"),
    "Merge",
    *merging.ATTRIBUTES,
)

Translate = Callable[[Entries], Entries]


@dataclass(slots=True)
class Member:
    name: str
    place: Place
    entries: Entries
    folder: str
    inputs: list[NodeOutput] = field(default_factory=list)
    borrowed: dict[str, str] = field(default_factory=dict)  # sandbox entry -> the folder it is relative to


def _member(name: str, node: tree.Node, place: Place, translate: Translate, warnings: Warnings) -> Member:
    if not isinstance(node, tree.Record):
        raise place.error(f"a node must be a record like [Executable = ...], not {brief(tree.show(node))}")
    inner: list[tree.Entry] = []
    outer: list[tree.Entry] = []
    for entry in node.entries:
        if entry.name.lower() == "description" and isinstance(entry.value, tree.Record):
            inner += entry.value.entries
        else:
            outer.append(replace(entry, name=_NODE_SPELLINGS.get(entry.name.lower(), entry.name)))
    entries = translate(by_key(inner, warnings) | by_key(outer, warnings))
    if "file" in entries:
        raise wrong(entries["file"], "no file can be read here; submit this with `dirac-wms submit FILE`")
    for entry in entries.values():
        known = None if entry.role else names.lookup(entry.name)
        if known and known.whole_submission and known.name not in OF_SPLIT_NODES:
            raise wrong(entry, "this is for all the Nodes, so it belongs only at the top of a file")
    place = node.entries[0].place if node.entries else place
    return Member(name, place, entries, setting(entries, "NodeFolder") or "")


def members(root: Entries, translate: Translate, warnings: Warnings) -> tuple[list[Member], list[tree.Entry]]:
    """The nodes in the order written, and the Dependencies inside and beside them."""
    entry = root["Nodes"]
    dependencies = [root["Dependencies"]] if "Dependencies" in root else []
    if isinstance(entry.value, tree.Record):
        named = by_key(entry.value.entries, warnings, attributes=False)
        if inside := named.pop("dependencies", None):
            dependencies.append(inside)
        checked_count(len(named), entry)
        found = [_member(one.name, one.value, one.place, translate, warnings) for one in named.values()]
    elif isinstance(entry.value, tree.List):
        checked_count(len(entry.value.items), entry)
        found = [_member("", item, entry.place, translate, warnings) for item in entry.value.items]
        for index, member in enumerate(found):
            member.name = setting(member.entries, "NodeName") or f"Node_{index}"
    else:
        raise wrong(entry, "expected a list or a record of nodes")
    seen = set()
    for member in found:
        try:
            name = values.name(member.name).lower()
        except Invalid as cause:
            raise member.place.error(f"a node's name: {cause}") from None
        if name in seen:
            raise member.place.error(f"two nodes are named {member.name}")
        seen.add(name)
    return found, dependencies


def _root_path(node: tree.Node) -> list[str] | None:
    """The names after `root`, if `node` is `root.a.b`."""
    path = []
    while isinstance(node, tree.Select):
        path.append(node.name)
        node = node.base
    return path[::-1] if path and isinstance(node, tree.Name) and node.name.lower() == "root" else None


class References:
    """Replaces `root.X` and `root.nodes.a.description.X[0]` by what they stand for."""

    def __init__(self, root: Entries, nodes: list[Member], budget: Budget) -> None:
        self._root = root
        self._nodes = nodes
        self._budget = budget
        self._written = [dict(member.entries) for member in nodes]
        self._targets: dict[tuple[int | None, str], tree.Node] = {}
        self.used: set[str] = set()  # the attributes that are referred to, in lower case
        self.index_of = {member.name.lower(): index for index, member in enumerate(nodes)}

    def resolve(self, member: Member) -> None:
        for key, entry in member.entries.items():
            try:
                value = self._resolve(entry.value, member if key == "InputSandbox" else None, entry.place)
            except Invalid as cause:
                raise wrong(entry, cause) from None
            if tree.height(value) > JDL_NESTING:
                raise wrong(entry, TOO_DEEP)
            member.entries[key] = replace(entry, value=value)

    def _resolve(self, node: tree.Node, taker: Member | None, place: Place, far: bool = True) -> tree.Node:
        """`taker` is the node whose InputSandbox this is. Only with `far` may it refer to other nodes."""
        if isinstance(node, tree.Word):
            if "root." not in node.value.lower() or "/" in node.value:
                return node
            expression = meaning(node)
            resolved = self._resolve(expression, taker, place, far)
            return node if resolved == expression else resolved
        path = _root_path(node.base if isinstance(node, tree.Index) else node)
        if path is None:
            return tree.rebuild(node, lambda child: self._resolve(child, taker, place, far))
        source, key, value = self._target(path, place, far)
        if isinstance(node, tree.Index):
            value = _item(value, node)
        self._budget.spend(len(tree.show(value)) // 20 + sum(1 for _ in tree.walk(value)), place)
        if taker is None:
            return value
        texts = [values.written(item) for item in values.flat(value)]
        if source is not None and key in ("OutputSandbox", "MergeOutputSandbox", "StdOutput", "StdError"):
            if any("%j" in text for text in texts):
                raise Invalid("another node's output can't be named by %j")
            taker.inputs += [NodeOutput(source, text) for text in texts if text]
            return tree.List(())
        own = source is not None and key in self._written[source]
        taker.borrowed |= dict.fromkeys(texts, self._nodes[source or 0].folder if own else "")
        return value

    def _target(self, path: list[str], place: Place, far: bool) -> tuple[int | None, str, tree.Node]:
        reference = ".".join(["root", *path])
        source = None
        if path[0].lower() == "nodes" and len(path) > 2:
            if not far:
                raise Invalid(f"this leads on to {brief(reference)}; refer to that directly")
            if (source := self.index_of.get(path[1].lower())) is None:
                raise Invalid(f"there is no node named {brief(path[1])}")
            path = path[3:] if path[2].lower() == "description" else path[2:]
        key = names.key(".".join(path))
        self.used.add(key.lower())
        if key.lower() in ChainMap(self._root, {} if source is None else self._written[source]):
            key = key.lower()
        if (source, key) not in self._targets:
            if source is not None and key in self._written[source]:
                value = self._written[source][key].value
                if any(isinstance(item, tree.Chain | tree.Call | tree.Record) for item in values.flat(value)):
                    raise Invalid(f"{brief(reference)} is not a plain value or a list of them")
                value = self._resolve(value, None, place, far=False)
            elif key not in self._root or key == "Nodes":
                raise Invalid(f"{brief(reference)} is not set")
            elif source is not None:
                return source, key, self._target(path, place, far=False)[2]
            else:
                value = self._root[key].value
            is_list = isinstance(value, tree.List)
            self._targets[source, key] = tree.List(tuple(values.flat(value))) if is_list else value
        return source, key, self._targets[source, key]


def _item(value: tree.Node, reference: tree.Index) -> tree.Node:
    items = value.items if isinstance(value, tree.List) else (value,)
    index = reference.index
    if not (isinstance(index, tree.Constant) and index.text.isdigit() and int(index.text) < len(items)):
        raise Invalid(f"{brief(tree.show(reference))} is not one of that list's {len(items)} items, from 0")
    return items[int(index.text)]
