"""Fills AliEn's `$1`, `$2` and so on in a syntax tree, where a value can't break out of its string."""

import re
from collections.abc import Sequence
from dataclasses import replace

from dirac_wms.core.limits import JDL_BYTES
from dirac_wms.jdl import names, values
from dirac_wms.jdl.fields import wrong
from dirac_wms.jdl.placeholders import ARGUMENT, FIRST, PLACEHOLDER, Slot, constant, plain
from dirac_wms.jdl.shell import INERT, CommandLine
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.parser import meaning
from dirac_wms.jdl.syntax.source import Invalid, check_text, too_large


class Filler:
    def __init__(self, args: Sequence[str], file_name: str) -> None:
        self._args = args
        self._file_name = file_name
        self._added = 0
        self.used = False

    def record(self, record: tree.Record) -> tree.Record:
        return tree.Record(tuple(map(self._entry, record.entries)))

    def _entry(self, entry: tree.Entry) -> tree.Entry:
        known = names.lookup(entry.name)
        try:
            if known and known.kind is values.COMMAND_LINE:
                items = values.flat(entry.value)
                is_line = items == [entry.value] or known.name == "SplitArguments"
                if is_line and len(items) == 1 and ARGUMENT.search(text := values.written(items[0])):
                    return replace(entry, value=tree.Text(self._line(text)))
            return replace(entry, value=self._node(entry.value))
        except Invalid as cause:
            raise wrong(entry, cause) from None

    def _value(self, found: re.Match[str]) -> str:
        if int(found[1]) > len(self._args):
            raise Invalid(f"{found[0]} has no value, since only {len(self._args)} --arg were given")
        value = self._args[int(found[1]) - 1]
        check_text(value)
        self.used = True
        self._added += len(value)
        if self._added > JDL_BYTES:
            raise too_large(self._file_name)
        return value

    def _node(self, node: tree.Node) -> tree.Node:
        if isinstance(node, tree.Record):
            return self.record(node)
        if isinstance(node, tree.Text):
            return tree.Text(ARGUMENT.sub(self._value, node.value))
        if isinstance(node, tree.Word) and ARGUMENT.search(node.value):
            if "/" not in node.value and not isinstance(expression := meaning(node), tree.Word | tree.Text):
                return self._node(expression)
            text = ARGUMENT.sub(self._value, node.value)
            return tree.Text(text) if isinstance(plain(text), tree.Text) else tree.Word(text)
        return tree.rebuild(node, self._node)

    def _line(self, text: str) -> str:
        """Quotes each value that the shell would otherwise act on."""
        # The other placeholders are filled later, so they hide behind NUL, which no text holds.
        hidden = iter(PLACEHOLDER.findall(text))
        text = PLACEHOLDER.sub("\0", text)
        parts: list[str | Slot] = []
        pending, end = [], 0
        for found in ARGUMENT.finditer(text):
            pending.append(text[end : found.start()])
            end = found.end()
            if INERT.fullmatch(value := self._value(found)):
                pending.append(value)
            else:
                parts += "".join(pending), constant(value)
                pending = []
        parts.append("".join([*pending, text[end:]]))
        line = CommandLine(tuple(filter(None, parts))).shell_text(FIRST)
        return re.sub("\0", lambda _: next(hidden), line)
