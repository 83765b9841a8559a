"""The syntax tree of a ClassAd, and its printer."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from dirac_wms.core.pacing import pace
from dirac_wms.jdl.syntax.source import Place

_LEVELS = ("||", "&&", "|", "^", "&", "== != =?= =!=", "< <= > >=", "<< >> >>>", "+ -", "* / %")
PRECEDENCE = {operator: level for level, group in enumerate(_LEVELS, 1) for operator in group.split()}
_UNARY = len(_LEVELS) + 1
_DEFAULT = _UNARY + 1  # the library binds `?:` tighter than a sign
_POSTFIX = _DEFAULT + 1
CONSTANTS = frozenset({"true", "false", "undefined", "error"})
RESERVED = CONSTANTS | {"is", "isnt"}
LARGEST_INTEGER = 2**63 - 1


@dataclass(frozen=True, slots=True)
class Text:
    value: str


@dataclass(frozen=True, slots=True)
class Word:
    """A value without quotes, as written. The attribute decides whether it is a string or an expression."""

    value: str


@dataclass(frozen=True, slots=True)
class Constant:
    """An unsigned number or one of CONSTANTS, in its one spelling."""

    text: str


@dataclass(frozen=True, slots=True)
class Name:
    name: str


@dataclass(frozen=True, slots=True)
class Select:
    base: Node
    name: str


@dataclass(frozen=True, slots=True)
class Index:
    base: Node
    index: Node


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: tuple[Node, ...]


@dataclass(frozen=True, slots=True)
class Unary:
    operator: str
    operand: Node


@dataclass(frozen=True, slots=True)
class Chain:
    """Operands joined by operators of one precedence. It is flat, so that length costs no recursion."""

    operands: tuple[Node, ...]
    operators: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Choice:
    condition: Node
    yes: Node
    no: Node


@dataclass(frozen=True, slots=True)
class List:
    items: tuple[Node, ...]


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    value: Node
    place: Place = field(compare=False, repr=False)  # of the value
    # custom: it is the user's own, whatever its name would mean. implied: the dialect sets it, unwritten.
    role: Literal["", "custom", "implied"] = field(default="", repr=False)


@dataclass(frozen=True, slots=True)
class Record:
    entries: tuple[Entry, ...]


Node = Text | Word | Constant | Name | Select | Index | Call | Unary | Chain | Choice | List | Record
Plain = bool | int | float | str | Sequence[str]


def children(node: Node) -> Sequence[Node]:
    pace()
    match node:
        case Text() | Word() | Constant() | Name():
            return ()
        case Select(only) | Unary(_, only):
            return (only,)
        case Index(base, index):
            return (base, index)
        case Call(_, parts) | Chain(parts) | List(parts):
            return parts
        case Choice(condition, yes, no):
            return (condition, yes, no)
        case Record(entries):
            return [entry.value for entry in entries]


def walk(node: Node) -> Iterator[Node]:
    """`node` and everything below it, in the order written."""
    stack = [node]
    while stack:
        node = stack.pop()
        yield node
        stack.extend(reversed(children(node)))


def height(node: Node) -> int:
    """The levels below `node`, counted without recursion."""
    levels, level = 0, children(node)
    while level:
        levels, level = levels + 1, [child for parent in level for child in children(parent)]
    return levels


def rebuild(node: Node, change: Callable[[Node], Node]) -> Node:
    """`node` with `change` applied to each of its children."""
    parts = tuple(map(change, children(node)))
    match node:
        case Select(_, name):
            return Select(parts[0], name)
        case Index():
            return Index(*parts)
        case Call(name):
            return Call(name, parts)
        case Unary(operator):
            return Unary(operator, parts[0])
        case Chain(_, operators):
            return Chain(parts, operators)
        case Choice():
            return Choice(*parts)
        case List():
            return List(parts)
        case Record(entries):
            return Record(tuple(replace(old, value=new) for old, new in zip(entries, parts, strict=True)))
    return node


def literal(value: Plain) -> Node:
    """The tree of a Python value. An integer that the library would read as 0 becomes a real."""
    if isinstance(value, str):
        return Text(value)
    if isinstance(value, bool):
        return Constant("true" if value else "false")
    if not isinstance(value, int | float):
        return List(tuple(map(literal, value)))
    if value < 0:
        return Unary("-", literal(-value))
    if isinstance(value, int) and value > LARGEST_INTEGER:
        value = float(value) if value.bit_length() < 1024 else math.inf
    if not math.isfinite(value):
        return Call("real", (Text("NaN" if math.isnan(value) else "INF"),))
    return Constant(repr(abs(value)))


_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_ESCAPES = {"\\": "\\\\", '"': '\\"', "'": "\\'", "\n": "\\n", "\t": "\\t", "\r": "\\r"}
# Reading a file would turn a no-break space into a plain one.
_UNPRINTABLE = "\\\\\x01-\x1f\x7f\u00a0\u2007\u202f"
_IN_STRING = re.compile(f'["{_UNPRINTABLE}]')
_IN_NAME = re.compile(f"['{_UNPRINTABLE}]")


def _escape(found: re.Match[str]) -> str:
    return _ESCAPES.get(found[0]) or "".join(f"\\{byte:03o}" for byte in found[0].encode())


def show_name(name: str) -> str:
    if _IDENTIFIER.fullmatch(name) and name.lower() not in RESERVED:
        return name
    return f"'{_IN_NAME.sub(_escape, name)}'"


def precedence(node: Node) -> int:
    match node:
        case Choice():
            return 0
        case Chain(_, operators):
            return PRECEDENCE.get(operators[0], _DEFAULT)
        case Unary():
            return _UNARY
    return _POSTFIX


class _Printer:
    def __init__(self, for_file: bool) -> None:
        self._for_file = for_file

    def value(self, node: Node) -> str:
        # In a file, an expression without blanks would be read back as a word.
        if self._for_file and not isinstance(node, Text | Word | List | Record):
            return f"( {self.show(node)} )"
        return self.show(node)

    def entry(self, entry: Entry) -> str:
        return f"{show_name(entry.name)} = {self.value(entry.value)}"

    def show(self, node: Node, least: int = 0) -> str:
        pace()
        own = precedence(node)
        match node:
            case Text(value):
                text = f'"{_IN_STRING.sub(_escape, value)}"'
            case Word(value) | Constant(value):
                text = value
            case Name(name):
                text = show_name(name)
            case Select(Constant(value), name):
                text = f"({value}).{show_name(name)}"
            case Select(base, name):
                text = f"{self.show(base, _POSTFIX)}.{show_name(name)}"
            case Index(base, index):
                text = f"{self.show(base, _POSTFIX)}[{self.show(index)}]"
            case Call(name, arguments):
                text = f"{name}({', '.join(map(self.show, arguments))})"
            case Unary(operator, operand):
                text = operator + self.show(operand, _UNARY)
            case Chain(operands, operators):
                pieces = [self.show(operands[0], own + 1)]
                for operator, operand in zip(operators, operands[1:], strict=True):
                    pieces += operator, self.show(operand, own + 1)
                text = " ".join(pieces)
            case Choice(condition, yes, no):
                text = f"{self.show(condition, 1)} ? {self.show(yes)} : {self.show(no)}"
            case List(items):
                text = f"{{{', '.join(map(self.value, items))}}}"
            case Record(entries):
                text = f"[{'; '.join(map(self.entry, entries))}]"
        return f"({text})" if own < least else text


def show(node: Node) -> str:
    """ClassAd text that `parse_expression` reads back as `node`."""
    return _Printer(for_file=False).show(node)


def show_file(record: Record) -> str:
    """JDL text that `parse_file` reads back as `record`."""
    printer = _Printer(for_file=True)
    return "".join(f"{printer.entry(entry)};\n" for entry in record.entries)
