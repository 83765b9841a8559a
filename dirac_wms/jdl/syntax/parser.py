"""Turns JDL text into a syntax tree, in one pass."""

import math
import re
from collections.abc import Iterable

from dirac_wms.core.errors import JdlError
from dirac_wms.core.limits import JDL_NESTING
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.scanner import ATTRIBUTE, QUOTES, Scanner
from dirac_wms.jdl.syntax.source import Place, Source, Warnings, brief
from dirac_wms.jdl.syntax.tree import Node

_OPERATOR = re.compile(r"=\?=|=!=|>>>|\|\||&&|[=!<>]=|<<|>>|[|^&<>+*%-]|/(?!\*)|(?i:isnt|is)\b")
_SPELLINGS = {"is": "=?=", "isnt": "=!="}
_SIGN = re.compile(r"[-+!~]")
_NUMBER = re.compile(r"0[xX][0-9a-fA-F]+|(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_PLACEHOLDER = re.compile(r"%(?:[snj]|\(\w+\)s)|\$[1-9][0-9]?")
TOO_DEEP = f"this is nested more than {JDL_NESTING} deep"
# DIRAC's Job class writes these without quotes, even where they have blanks.
_LABELS = ("jobname", "jobgroup")
_PHRASE = re.compile(r"[\w%][\w%().:+-]*(?: +[\w%().:+-]+){1,1000}(?=;)")
_CONDOR = re.compile(r"^[ \t]*(?:queue\b(?![ \t]*=)|universe[ \t]*=[ \t]*\w+[ \t]*$)", re.I | re.M)


class _Parser(Scanner):
    def __init__(self, source: Source, warnings: Warnings, words: bool) -> None:
        super().__init__(source)
        self._warnings = warnings
        self._words = words
        self._depth = 0

    def _deeper(self) -> None:
        self._depth += 1
        if self._depth > JDL_NESTING:
            raise self.place().error(TOO_DEEP)

    def _need(self, token: str) -> None:
        if not self.take(token):
            raise self.expected(f"'{token}'")

    def finish(self, results: Iterable[tuple[Node, Place]]) -> None:
        if self.peek():
            raise self.expected("the end")
        # An operator deepens its left operand after that was read, which `_deeper` can't see.
        for node, place in results:
            if tree.height(node) > JDL_NESTING:
                raise place.error(TOO_DEEP)

    def file(self) -> tree.Record:
        record = self._record("]") if self.take("[") else self._record("")
        while self.take(";"):
            pass
        self.finish((entry.value, entry.place) for entry in record.entries)
        return record

    def _record(self, closer: str) -> tree.Record:
        entries: list[tree.Entry] = []
        while True:
            if self.take(";"):
                continue
            if self.peek() == closer:
                self.take(closer)
                return tree.Record(tuple(entries))
            name = self.match(ATTRIBUTE) or self.quoted_name()
            if not name:
                raise self.expected("an attribute's name" + (" or ']'" if closer else ""))
            if not self.take("="):
                raise self.expected(f"'=' after {brief(name)}")
            if self.peek() in ";]" or self.at_next_attribute():
                raise Place(self.source, self.last_end).error(f"{brief(name)} has no value")
            place = self.place()
            phrase = self.match(_PHRASE) if name.lower() in _LABELS else ""
            entries.append(
                tree.Entry(name, tree.Text(phrase) if phrase else self.value(in_list=False), place)
            )
            if self.at_next_attribute():
                self._warnings.add(Place(self.source, self.last_end), f"a ';' is missing after {name}")
            elif self.peek() not in (";", closer, ""):
                raise self.expected(f"';' after the value of {brief(name)} (text with blanks needs quotes)")

    def _list(self) -> tree.List:
        items = []
        while not self.take("}"):
            items.append(self.value(in_list=True))
            if not self.take(",") and self.peek() != "}":
                raise self.expected("',' or '}'")
        return tree.List(tuple(items))

    def value(self, in_list: bool) -> Node:
        if self._words and (word := self.word(in_list)):
            return tree.Word(word)
        if in_list and self.peek() and self.peek() in QUOTES:
            # Lists of strings are the bulk of a large file, so they skip the operator levels.
            start = self.at
            text = self.string(in_list=True)
            if self.peek() in ",}":
                return tree.Text(text)
            self.at = start
        return self.expression()

    def expression(self) -> Node:
        node = self._chain(1)
        if self.take("?"):
            self._deeper()
            yes = self.expression()
            self._need(":")
            node = tree.Choice(node, yes, self.expression())
            self._depth -= 1
        return node

    def _operator(self) -> str:
        found = _OPERATOR.match(self.text, self.at)
        return _SPELLINGS.get(found[0].lower(), found[0]) if found else ""

    def _chain(self, least: int) -> Node:
        depth = self._depth
        node = self._operand()
        while (level := tree.PRECEDENCE.get(self._operator(), 0)) >= least:
            self._deeper()
            operands, operators = [node], []
            while tree.PRECEDENCE.get(operator := self._operator()) == level:
                self.match(_OPERATOR)
                operators.append(operator)
                operands.append(self._chain(level + 1))
            node = tree.Chain(tuple(operands), tuple(operators))
        self._depth = depth
        return node

    def _operand(self) -> Node:
        depth = self._depth
        node: Node
        if sign := self.match(_SIGN):
            self._deeper()
            node = tree.Unary(sign, self._operand())
        else:
            node = self._suffixes(self._primary())
        self._depth = depth
        return node

    def _suffixes(self, node: Node) -> Node:
        while True:
            if self.take("."):
                self._deeper()
                name = self.match(_IDENTIFIER) or self.quoted_name()
                if not name:
                    raise self.expected("a name after '.'")
                node = tree.Select(node, name)
            elif self.take("["):
                self._deeper()
                node = tree.Index(node, self.expression())
                self._need("]")
            elif self.take("?:"):
                self._deeper()
                return tree.Chain((node, self._operand()), ("?:",))
            else:
                return node

    def _primary(self) -> Node:
        first = self.peek()
        if first and first in QUOTES:
            return tree.Text(self.string(in_list=False))
        if first and first in "({[":
            self._deeper()
            self.take(first)
            node = self._list() if first == "{" else self._record("]") if first == "[" else self.expression()
            if first == "(":
                self._need(")")
            self._depth -= 1
            return node
        place = self.place()
        if number := self.match(_NUMBER):
            return _number(number, place)
        if name := self.match(_IDENTIFIER):
            if name.lower() in tree.CONSTANTS:
                return tree.Constant(name.lower())
            return self._call(name) if self.take("(") else tree.Name(name)
        if name := self.quoted_name():
            return tree.Name(name)
        if placeholder := self.match(_PLACEHOLDER):
            return tree.Word(placeholder)
        raise self.expected("a value")

    def _call(self, name: str) -> tree.Call:
        self._deeper()
        arguments: list[Node] = []
        while not self.take(")"):
            if arguments and not self.take(","):
                raise self.expected("',' or ')'")
            arguments.append(self.expression())
        self._depth -= 1
        return tree.Call(name, tuple(arguments))


def _number(text: str, place: Place) -> tree.Constant:
    hexadecimal = text[:2].lower() == "0x"
    if hexadecimal or text.isdigit():
        if len(text) < 100 and (whole := int(text, 16 if hexadecimal else 10)) <= tree.LARGEST_INTEGER:
            return tree.Constant(str(whole))
    elif math.isfinite(real := float(text)):
        return tree.Constant(repr(real))
    raise place.error(f"the number {brief(text)} is too large")


def parse_file(source: Source, warnings: Warnings) -> tree.Record:
    """The attributes of a whole file, with or without its outer brackets."""
    try:
        record = _Parser(source, warnings, words=True).file()
    except JdlError:
        _refuse_condor(source)
        raise
    if ";" not in source.text:
        _refuse_condor(source)
    return record


def _refuse_condor(source: Source) -> None:
    if found := _CONDOR.search(source.text):
        cause = 'this is an HTCondor submit file, not JDL; a JDL file reads like Executable = "a.sh";'
        raise Place(source, found.start()).error(cause) from None


def parse_value(source: Source) -> Node:
    """One value as it would stand after `Name =` in a file."""
    parser = _Parser(source, Warnings(), words=True)
    node = parser.value(in_list=False)
    parser.take(";")
    parser.finish([(node, Place(source, 0))])
    return node


def parse_expression(text: str) -> Node:
    """One ClassAd expression. The only words in it are placeholders."""
    parser = _Parser(Source("expression", text), Warnings(), words=False)
    node = parser.expression()
    parser.finish([(node, Place(parser.source, 0))])
    return node


def meaning(node: Node) -> Node:
    """`node` with each word read as an expression, or as a string where it isn't one."""
    if not isinstance(node, tree.Word):
        return tree.rebuild(node, meaning)
    if "://" not in node.value:
        try:
            return parse_expression(node.value)
        except JdlError:
            pass
    return tree.Text(node.value)
