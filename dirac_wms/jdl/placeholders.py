"""Finds placeholders in strings once, so that filling them for a subjob is only a join."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from dirac_wms.core.pacing import pace
from dirac_wms.jdl.syntax import tree

Value = str | tuple[str, ...]
# A subjob's index, its job id as text, and its input files.
Context = tuple[int, str, Sequence[str]]
FIRST: Context = (0, "%j", ())

ARGUMENT = re.compile(r"\$([1-9][0-9]?)")
PLACEHOLDER = re.compile(r"%%?(?:[snj]|\(\w{1,255}\)s)|_PARAM_|#alien[^#\s]{1,255}#")
# Where nothing fills one of these it is refused, so in any job `%%` makes it text.
OF_SPLITS = re.compile(r"(?<!%)%\((?:FirstEvent|NbEvents|Seed|Index)\)s")
_NUMBER = re.compile(r"-?[0-9]{1,18}|-?[0-9]{1,18}(?:\.[0-9]{1,30})?(?:[eE][-+]?[0-9]{1,2})?")


@dataclass(frozen=True, slots=True, eq=False)
class Slot:
    get: Callable[[Context], Value]
    distinct: bool = False  # no two subjobs get the same value
    varies: bool = True  # with the index
    longest: int = 16  # about the most characters in a value
    is_fixed: bool = False  # it is the value of a combined split, and counts as written text where it can

    def text(self, context: Context) -> str:
        value = self.get(context)
        return value if isinstance(value, str) else f"{{{','.join(value)}}}"


JOB_ID = Slot(lambda context: context[1], distinct=True, varies=False)
Template = tuple[str | Slot, ...]


def constant(value: str) -> Slot:
    return Slot(lambda _: value, varies=False, longest=len(value))


def fixed(value: Value) -> Slot:
    return Slot(lambda _: value, varies=False, longest=len("".join(value)), is_fixed=True)


def with_fixed_as_text(template: Template, splices: bool) -> list[Template]:
    """With `splices`, a value that is a list and stands alone gives a template for each item."""
    if not any(slot.is_fixed for slot in slots_of(template)):
        return [template]
    if splices and len(template) == 1 and not isinstance(value := slots_of(template)[0].get(FIRST), str):
        return [(item,) for item in value if item]
    parts: list[str | Slot] = []
    for part in template:
        part = part.text(FIRST) if isinstance(part, Slot) and part.is_fixed else part
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += part
        elif part:
            parts.append(part)
    return [tuple(parts)]


def render(template: Template, context: Context) -> str:
    return "".join([part if isinstance(part, str) else part.text(context) for part in template])


def slots_of(template: Template) -> list[Slot]:
    return [part for part in template if isinstance(part, Slot)]


class Placeholders:
    """The placeholders that one description fills. Any other is left as it is.

    `slots` is keyed in lower case. `alien` makes the slot for an `#alien...#`, if it can.
    """

    def __init__(
        self, slots: Mapping[str, Slot] | None = None, alien: Callable[[str], Slot | None] | None = None
    ) -> None:
        self._slots = {"%j": JOB_ID, **(slots or {})}
        self._alien = alien

    @property
    def names(self) -> list[str]:
        return list(self._slots)

    def slot(self, text: str) -> Slot | None:
        if text[0] == "#":
            return self._alien(text) if self._alien else None
        return self._slots.get(text.lower())

    @property
    def fixed(self) -> dict[str, Slot]:
        return {name: slot for name, slot in self._slots.items() if slot.is_fixed}

    def with_slots(self, slots: Mapping[str, Slot]) -> "Placeholders":
        return Placeholders({**self._slots, **slots}, self._alien)

    def of_parent(self) -> "Placeholders":
        """It fills only `%j`, but takes an escaped placeholder for text as the subjobs do."""
        return Placeholders({"%n": constant("%n")} if "%n" in self._slots else None)

    def unfilled(self, text: str) -> list[str]:
        """The placeholders in `text` that look as if they were meant to be filled, but won't be."""
        starts = ("%(", "#") if len(self._slots) > 1 else ("#",)
        return [one for one in PLACEHOLDER.findall(text) if one.startswith(starts) and not self.slot(one)]

    def template(self, text: str) -> Template:
        """`text` as strings and slots. Strings are never empty, and never next to each other."""
        parts: list[str | Slot] = []
        pending: list[str] = []
        end = 0
        pace()
        for found in PLACEHOLDER.finditer(text):
            pace()
            if found[0].startswith("%%"):
                is_value = (slot := self.slot(found[0][1:])) and slot.is_fixed
                if is_value or found[0] == "%%j" or "%n" in self._slots or OF_SPLITS.match(found[0][1:]):
                    pending.append(text[end : found.start()])
                    end = found.start() + 1
            elif slot := self.slot(found[0]):
                parts += "".join([*pending, text[end : found.start()]]), slot
                pending, end = [], found.end()
        parts.append("".join([*pending, text[end:]]))
        return tuple(part for part in parts if part)

    def slots_in(self, node: tree.Node) -> list[Slot]:
        return [slot for leaf in tree.walk(node) for slot in slots_of(self.template(text_of(leaf)))]

    def fill(self, node: tree.Node, context: Context) -> tree.Node:
        """`node` with no word left. What fills a word is a number, a boolean or a string, never code."""
        if isinstance(node, tree.List):
            items: list[tree.Node] = []
            for item in node.items:
                filled = self.fill(item, context)
                spliced = isinstance(filled, tree.List) and not isinstance(item, tree.List)
                items += tree.children(filled) if spliced else [filled]
            return tree.List(tuple(items))
        if not (text := text_of(node)):
            return tree.rebuild(node, lambda child: self.fill(child, context))
        template = self.template(text)
        if isinstance(node, tree.Name) and not slots_of(template):
            return node
        convert = tree.Text if isinstance(node, tree.Text) else plain
        if len(template) == 1 and isinstance(template[0], Slot):
            value = template[0].get(context)
            return convert(value) if isinstance(value, str) else tree.List(tuple(map(convert, value)))
        return convert(render(template, context))


def text_of(node: tree.Node) -> str:
    """The part of a leaf in which placeholders can stand."""
    if isinstance(node, tree.Text | tree.Word):
        return node.value
    return node.name if isinstance(node, tree.Name) else ""


def plain(text: str) -> tree.Node:
    """The number or boolean that `text` spells, else the string."""
    if _NUMBER.fullmatch(text):
        return tree.literal(int(text) if text.lstrip("-").isdigit() else float(text))
    return tree.Constant(text.lower()) if text.lower() in ("true", "false") else tree.Text(text)
