"""Decides which expressions the ClassAd library may see, and which of a job's attributes they read."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dirac_wms.core.errors import JdlError
from dirac_wms.core.limits import JDL_NESTING
from dirac_wms.core.pacing import pace
from dirac_wms.jdl import names
from dirac_wms.jdl.fields import Field
from dirac_wms.jdl.names import NEEDS
from dirac_wms.jdl.placeholders import Context, Slot
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.source import Invalid, Place, Warnings, brief

# Left out are those that run text or read the host (eval, userHome, userMap), those whose result can be
# the product of their arguments' sizes (join, replace, regexps), and those that the library runs as it
# parses (absTime, relTime).
_FUNCTIONS = """
    isUndefined isError isString isInteger isReal isList isClassAd isBoolean ifThenElse
    int real string bool floor ceiling round pow quantize random
    member identicalMember size sum avg min max anyCompare allCompare
    strcat substr toUpper toLower strcmp stricmp regexp regexpMember split splitUserName splitSlotName
    stringListSize stringListSum stringListAvg stringListMin stringListMax stringListMember
    stringListIMember stringListsIntersect stringListSubsetMatch stringListISubsetMatch
    stringList_regexpMember versioncmp versionGT versionGE versionLT versionLE versionEQ version_in_range
    time interval
"""
FUNCTIONS = {name.lower(): name for name in _FUNCTIONS.split()}
# They read gLite's information system or its access rules. A file with one can be read, but not submitted.
_GLITE_FUNCTIONS = {
    "fqanmember": "your token and each site's policy decide who may run there, so leave it out",
    **dict.fromkeys(
        ("anymatch", "allmatch", "whichmatch", "retrieveclosesesinfo"),
        'write a condition such as member("NAME", other.CloseSE)',
    ),
    "listattrregex": "name the attribute itself",
    **dict.fromkeys(("successfraction", "measuredresponsetime"), "nothing advertises that, so leave it out"),
}
# In characters, with references expanded.
MOST_SIZE = 250_000
# The library counts each operator of a chain as a level, and gives up at 400.
MOST_LEVELS = 300
# In lower case. The server sets all but the first for each evaluation.
CLOCK_NAMES = frozenset({"currenttime", "mycurrenttime", "glidein_todie", "glidein_toretire"})
_STEPS_A_JOB = 5
_OWN_SCOPES = ("my", "self")
_SCOPES = (*_OWN_SCOPES, "other", "target", "parent", "toplevel", "root")


class Budget:
    """Bounds the work on one file, where a few bytes of each node can stand for a large part of the root."""

    def __init__(self) -> None:
        self._left = 2_000_000

    def spend(self, amount: int, place: Place) -> None:
        pace()
        self._left -= amount
        if self._left < 0:
            raise place.too_large("the nodes are too large with their references and dependencies expanded")


def reference_of(node: tree.Node) -> tuple[str, str] | None:
    """The scope and the name that `node` reads, if it reads an attribute of either ad."""
    match node:
        case tree.Name(name):
            return "my", name
        case tree.Select(tree.Name(scope), name) | tree.Index(tree.Name(scope), tree.Text(name)):
            if scope.lower() in _SCOPES:
                return scope.lower(), name
    return None


def is_volatile(node: tree.Node) -> bool:
    """Whether `node` reads the clock or a random number."""
    for part in tree.walk(node):
        if isinstance(part, tree.Call) and part.name.lower() in ("time", "random"):
            return True
        if (reference := reference_of(part)) and reference[1].lower() in CLOCK_NAMES:
            return True
    return False


def _standard_member(node: tree.Node, alien: bool) -> tree.Node:
    """`node` with AliEn's `member(list, item)` turned round. A literal argument settles the order."""
    node = tree.rebuild(node, lambda child: _standard_member(child, alien))
    if isinstance(node, tree.Call) and node.name.lower() == "member" and len(node.arguments) == 2:
        first, second = node.arguments
        scalars = tree.Text | tree.Constant
        standard = isinstance(first, scalars) or isinstance(second, tree.List)
        if not standard and (alien or isinstance(first, tree.List) or isinstance(second, scalars)):
            return tree.Call(node.name, (second, first))
    return node


class _Extent(NamedTuple):
    size: int
    nesting: int = 0
    levels: int = 0


class Closure:
    """A job's Requirements and Rank, with all that they read of it. Raises JdlError if they are unsafe.

    `also` names more attributes, which policies read.
    """

    def __init__(
        self, fields: Mapping[str, Field], context: Context, alien: bool, also: Sequence[str] = ()
    ) -> None:
        self._fields = fields
        self._context = context
        self._alien = alien
        self._extents: dict[str, _Extent | None] = {}  # None while it is being measured
        self._texts: dict[str, str] = {}
        self._attributes: dict[str, tuple[str, str]] = {}
        self.looked_up: dict[str, Field | None] = {}
        self.slots: set[Slot] = set()
        self.refusals: list[tuple[Field, str]] = []
        self.work = 0
        for key in ("Requirements", "Rank"):
            self._attribute(key, 0)
        for name in also:
            try:
                self._attribute(name, 0)
            except (JdlError, Invalid):
                # It was accepted as a mere label, so it costs the job only the sites that read it.
                self._attributes[name] = (name, "error")
        self.requirements = self._texts.get("Requirements", "")
        self.rank = self._texts.get("Rank", "")
        self.attributes = tuple(pair for _, pair in sorted(self._attributes.items()))

    def require(self, name: str) -> None:
        """Raises JdlError if this attribute is unsafe too, or if `submit` would refuse what was read."""
        self._attribute(name, 0)
        for field, cause in self.refusals:
            raise field.error(cause, self._context)

    def _attribute(self, name: str, depth: int) -> _Extent:
        key = names.key(name)
        if key not in self._fields and name.lower() in self._fields:
            self.looked_up[key], key = None, name.lower()
        field = self.looked_up[key] = self._fields.get(key)
        if field is None:
            return _Extent(1)
        if key not in self._extents:
            self._extents[key] = None
            self._extents[key] = self._field(key, field, depth)
        extent = self._extents[key]
        if extent is None:
            raise Invalid(f"{name} is defined by itself; the resource's attribute is other.{name}")
        if key.lower() != name.lower():
            self._attributes[name.lower()] = (name, key)
        return extent

    def _field(self, key: str, field: Field, depth: int) -> _Extent:
        self.slots.update(slot for slot in field.slots if slot.varies)
        node = self._without_glite(field.expression(self._context), field)
        try:
            if key in ("Requirements", "Rank"):
                if node == tree.Text(""):
                    return _Extent(1)
                if isinstance(node, tree.Text | tree.List | tree.Record):
                    raise Invalid(f"{brief(tree.show(node))} is neither a condition nor a number")
            extent = self._measure(node, depth, in_record=False)
        except Invalid as cause:
            raise field.error(cause, self._context) from None
        text = self._texts[key] = tree.show(_standard_member(node, self._alien))
        self.work += len(text) // 50
        if key not in NEEDS:
            self._attributes[key.lower()] = (field.name, text)
        return extent

    def _without_glite(self, node: tree.Node, field: Field) -> tree.Node:
        if isinstance(node, tree.Call) and (instead := _GLITE_FUNCTIONS.get(node.name.lower())):
            self.refusals.append((field, f"gLite's function {node.name} isn't evaluated: {instead}"))
            return tree.Constant("error")
        return tree.rebuild(node, lambda child: self._without_glite(child, field))

    def _measure(self, node: tree.Node, depth: int, in_record: bool) -> _Extent:
        self.work += 1
        too_deep = f"this is nested more than {JDL_NESTING} deep with its references expanded"
        if depth > JDL_NESTING:
            raise Invalid(too_deep)
        if reference := reference_of(node):
            scope, name = reference
            if name.lower() in _SCOPES:
                raise Invalid(f"{name} must be followed by an attribute's name, as in other.Memory")
            if in_record:
                raise Invalid(f"a record that is used in matching can't refer to {name}")
            parts = [self._attribute(name, depth + 1)] if scope in _OWN_SCOPES else []
            if scope not in (*_OWN_SCOPES, "other", "target"):
                raise Invalid(f"{scope}.{name} means nothing here; use my.{name} or other.{name}")
            size = len(name)
        else:
            if isinstance(node, tree.Call) and node.name.lower() not in FUNCTIONS:
                raise Invalid(f"the function {brief(node.name)} is unknown or not allowed")
            in_record = in_record or isinstance(node, tree.Record)
            parts = []
            for child in tree.children(node):
                parts.append(self._measure(child, depth + 1, in_record))
            size = len(node.value) + 2 if isinstance(node, tree.Text) else 4
            if isinstance(node, tree.Record):
                size += sum(len(entry.name) for entry in node.entries)
        size += growth(node) * sum(part.size for part in parts)
        nesting = max((part.nesting + 1 for part in parts), default=0)
        own_levels = len(node.operators) if isinstance(node, tree.Chain) else 1
        levels = own_levels + max((part.levels for part in parts), default=0)
        if size > MOST_SIZE:
            raise Invalid(f"this is too large with its references expanded: over {MOST_SIZE} characters")
        if nesting > JDL_NESTING:
            raise Invalid(too_deep)
        if levels > MOST_LEVELS:
            raise Invalid(f"this chains more than {MOST_LEVELS} terms; use member() with a list")
        return _Extent(size, nesting, levels)


def growth(node: tree.Node) -> int:
    """Turning a list or a record into a string escapes its strings, which can double them each time."""
    if isinstance(node, tree.Call) and node.name.lower().startswith("split"):
        return 4
    return 2 if isinstance(node, tree.List | tree.Record) else 1


class Closures:
    """Makes the closures of one file's jobs, once for all the nodes that inherit the same attributes."""

    def __init__(self, alien: bool, budget: Budget, warnings: Warnings) -> None:
        self.alien = alien
        self._warnings = warnings
        self._budget = budget
        self._made: dict[tuple[Field | None, Field | None], Closure] = {}

    def of(self, fields: Mapping[str, Field], context: Context) -> Closure:
        pace(_STEPS_A_JOB)
        roots = (fields.get("Requirements"), fields.get("Rank"))
        closure = self._made.get(roots)
        if closure and all(fields.get(key) is field for key, field in closure.looked_up.items()):
            work = len(closure.looked_up) // 4
        else:
            closure = self._made[roots] = Closure(fields, context, self.alien)
            work = closure.work
            for source, cause in closure.refusals:
                self._warnings.refuse(source.entry.place, f"{source.entry.name}: {cause}")
        if first := roots[0] or roots[1]:
            self._budget.spend(work, first.entry.place)
        return closure
