"""One attribute, compiled: converted once if it is the same for all subjobs, else ready to be filled."""

from collections.abc import Iterable
from fractions import Fraction
from functools import cached_property
from typing import Any

from dirac_wms.core.errors import JdlError
from dirac_wms.core.pacing import pace
from dirac_wms.jdl import names, pilot_levels, values
from dirac_wms.jdl.classads.metadata_query import query_of
from dirac_wms.jdl.output_metadata import pairs_of
from dirac_wms.jdl.placeholders import (
    ARGUMENT,
    FIRST,
    Context,
    Placeholders,
    Slot,
    Template,
    render,
    slots_of,
    with_fixed_as_text,
)
from dirac_wms.jdl.shell import CommandLine
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.parser import meaning, parse_expression
from dirac_wms.jdl.syntax.source import Invalid, Warnings, brief

Entries = dict[str, tree.Entry]
_CHARACTERS_A_STEP = 100
_EXPRESSIONS = (values.EXPRESSION, values.QUERY)
# These are converted from their trees.
_CONVERTED_TREES = (values.QUERY, values.METADATA)
_TREES = (values.EXPRESSION, values.STRUCTURE, values.ANYTHING, *_CONVERTED_TREES)
# A job that lacks some of these files can still succeed.
_FILE_LISTS = ("InputData", "OutputData", "OutputSandbox", "MergeOutputData", "MergeOutputSandbox")


def by_key(entries: Iterable[tree.Entry], warnings: Warnings, attributes: bool = True) -> Entries:
    """The last entry of each attribute, by its key. With `attributes` off, keys are just lower case."""
    found: Entries = {}
    for entry in entries:
        key = names.key(entry.name) if attributes else entry.name.lower()
        if key in found and _gist(found[key].value) != _gist(entry.value):
            if key in _FILE_LISTS and _drops_some(found[key].value, entry.value):
                cause = "was already given other files, which this would drop: list them all in one place"
                warnings.refuse(entry.place, f"{entry.name} {cause}")
            else:
                cause = "was already given another value; this later one is used"
                warnings.add(entry.place, f"{entry.name} {cause}")
        found[key] = entry
    return found


def _drops_some(earlier: tree.Node, later: tree.Node) -> bool:
    kept = {repr(item) for item in _gist(later)}
    return any(item != "" and repr(item) not in kept for item in _gist(earlier))


def _gist(node: tree.Node) -> list[object]:
    return [item.value if isinstance(item, tree.Text | tree.Word) else item for item in values.flat(node)]


def texts_of(entry: tree.Entry | None) -> list[str]:
    """Its items as they are written, without the empty ones. It checks nothing."""
    items = values.flat(entry.value) if entry else []
    texts = (item.value if isinstance(item, tree.Text | tree.Word) else tree.show(item) for item in items)
    return list(filter(None, texts))


def wrong(entry: tree.Entry, cause: object) -> JdlError:
    return entry.place.error(f"{entry.name}: {cause}")


class Field:
    """`slots` are its placeholders. With `lacks_args`, a value that waits for `$1` isn't checked."""

    def __init__(self, entry: tree.Entry, placeholders: Placeholders, lacks_args: bool = False) -> None:
        pace()
        known = None if entry.role == "custom" else names.lookup(entry.name)
        self.entry = entry
        self.name = known.name if known and "." not in entry.name else entry.name
        self.kind = known.kind if known else values.ANYTHING
        if entry.name.lower() == names.ENCODED_ENVIRONMENT:
            self.kind = values.ENCODED_ENVIRONMENT
        self.slots: list[Slot] = []
        self.templates: list[Template] = []
        self.placeholders = placeholders
        self._line: CommandLine | None = None
        self._node = entry.value
        self._value: Any = None
        self._waits = False
        self._fill_steps = 0
        try:
            self._compile()
        except Invalid as cause:
            if not (lacks_args and ARGUMENT.search(tree.show(entry.value))):
                raise wrong(entry, cause) from None
            self.slots, self._waits = [], True

    def _compile(self) -> None:
        kind, node = self.kind, self.entry.value
        if kind is values.STRUCTURE:
            return
        if kind in _TREES:
            if kind is not values.METADATA:
                self._node = _expression(node) if kind in _EXPRESSIONS else meaning(node)
            self.slots = self.placeholders.slots_in(self._node)
            if kind in _CONVERTED_TREES and not self.slots:
                self._value = self._convert(FIRST)
            return
        items = values.flat(node)
        # AliEn wraps a whole command line in a list.
        is_line = kind is values.COMMAND_LINE and (items == [node] or self.name == "SplitArguments")
        if len(items) > 1 and (is_line or not (kind.many or kind is values.COMMAND_LINE)):
            raise Invalid(f"expected a single value, but found {brief(tree.show(node))}")
        texts = map(values.written_number if kind.numeric else values.written, items)
        self.templates = [self.placeholders.template(text) for text in texts]
        # In a command line a value must stay one word, whatever it holds.
        if kind is not values.COMMAND_LINE:
            self.templates = [each for t in self.templates for each in with_fixed_as_text(t, kind.many)]
        self.slots = [slot for template in self.templates for slot in slots_of(template)]
        sizes = (len(part) if isinstance(part, str) else part.longest for t in self.templates for part in t)
        self._fill_steps = sum(1 + size // _CHARACTERS_A_STEP for size in sizes)
        if is_line and items:
            self._line = CommandLine(self.templates[0])
        if not self.slots:
            self._value = self._convert(FIRST)

    @property
    def is_converted(self) -> bool:
        """Whether `get` gives its value, and so checks it."""
        return bool(self.templates) or self.kind in _CONVERTED_TREES

    @cached_property
    def needs_level_2(self) -> bool:
        """Worked out once, however many nodes inherit it."""
        return pilot_levels.needs_level_2(self.name, self.templates)

    def items(self, context: Context, templates: Iterable[Template] | None = None) -> list[str]:
        """The filled strings, with a value that is a list spliced in."""
        items: list[str] = []
        for template in self.templates if templates is None else templates:
            if len(template) != 1:
                items.append(render(template, context))
            else:
                value = template[0] if isinstance(template[0], str) else template[0].get(context)
                items += [value] if isinstance(value, str) else value
        return items

    def _convert(self, context: Context) -> Any:
        pace(self._fill_steps)
        if self.kind is values.QUERY:
            node = self.expression(context)
            if node == tree.Text("") and not self.slots:
                raise Invalid("it is empty, and would take every file: give a query, or leave it out")
            return None if node == tree.Text("") else query_of(node).text
        if self.kind is values.METADATA:
            return pairs_of(self._node, lambda text: render(self.placeholders.template(text), context))
        if self._line:
            return self._line.fill(context)
        if self.kind is values.COMMAND_LINE:
            return tuple(self.items(context)), ""
        if self.kind.many:
            items = [item for item in self.items(context) if item]
            return self.kind.convert(items) if items else None
        text = render(self.templates[0], context) if self.templates else ""
        return self.kind.convert(text) if text.strip() else None

    def get(self, context: Context) -> Any:
        """The converted value, or None if it is empty. For a command line: its words, and its shell text."""
        if not self.slots:
            return self._value
        try:
            return self._convert(context)
        except Invalid as cause:
            raise self.error(cause, context) from None

    def error(self, cause: object, context: Context) -> JdlError:
        varies = self.slots and context[0]
        return wrong(self.entry, f"{cause} (in subjob {context[0]})" if varies else cause)

    def expression(self, context: Context) -> tree.Node:
        """The value as a ClassAd expression sees it."""
        if self.kind in _TREES:
            return self.placeholders.fill(self._node, context)
        shown = self.shown(context)
        return tree.Constant("undefined") if shown is None else tree.literal(shown)

    def shown(self, context: Context) -> Any:
        """A JSON value: numbers in their units, and strings and lists as written. None if it is empty."""
        if self._waits:
            return _json(self.entry.value)
        if self.kind is values.METADATA:
            return dict(self.get(context)) or None
        if self.kind in _EXPRESSIONS:
            node = self.expression(context)
            return None if node == tree.Text("") else tree.show(node)
        if self.kind in _TREES:
            return _json(self.placeholders.fill(self.entry.value, context))
        value = self.get(context)
        if self._line:
            return render(self.templates[0], context)
        if isinstance(value, bool):
            return value
        if self.kind is values.COMMAND_LINE or self.kind is values.JOB_IDS:
            return list(value[0] if self.kind is values.COMMAND_LINE else value or ())
        if self.kind.many:
            return [item for item in self.items(context) if item]
        if isinstance(value, Fraction):
            return int(value) if value.denominator == 1 else float(value)
        return value


def _expression(node: tree.Node) -> tree.Node:
    """Requirements, Rank and a query are never text, so quotes around them mean nothing."""
    if isinstance(node, tree.Text | tree.Word):
        try:
            return parse_expression(node.value) if node.value.strip() else tree.Text("")
        except JdlError as error:
            cause = error.message.partition(": ")[2]
            raise Invalid(f"{brief(node.value)} is not an expression: {cause}") from None
    return meaning(node)


def _json(node: tree.Node) -> Any:
    match node:
        case tree.Text(text) | tree.Word(text):
            return text
        case tree.List(items):
            return list(map(_json, items))
        case tree.Record(entries):
            return {entry.name: _json(entry.value) for entry in entries}
        case tree.Constant("true" | "false" as text):
            return text == "true"
        case tree.Constant(text) if text[0].isdigit():
            return int(text) if text.isdigit() else float(text)
        case tree.Unary("-", tree.Constant(text) as number) if text[0].isdigit():
            return -_json(number)
    return tree.show(node)


def setting(entries: Entries, key: str, lacks_args: bool = False) -> Any:
    """The converted value of an attribute that takes no placeholders, or None."""
    return Field(entries[key], Placeholders(), lacks_args).get(FIRST) if key in entries else None
