"""Reads Arguments as the rest of a POSIX shell command line, and fills placeholders in it as mere text."""

import re
from collections.abc import Callable
from typing import NamedTuple

from dirac_wms.core.pacing import pace, paced
from dirac_wms.jdl.placeholders import Context, Slot, Template
from dirac_wms.jdl.syntax.source import Invalid, brief

_BLANKS = re.compile(r"[ \t\n]+")
_ORDINARY = re.compile(r"""[^ \t\n'"\\$`|&;<>()*?\[#~]+""")
# Expansions that hold no placeholder, and no quote that could hide their end.
_CLOSED = re.compile(r"""\$\{[^{}'"`\\$]*\}|\$\(\([^()'"`\\]*\)\)|`[^`\\]*`|\$\$""")
# After one of these, shells differ on what is quoted, or only a full parser could tell.
_INTRICATE = re.compile(r"`|\$\{|\$\(\(|\$\[")
_INTRICATE_UNQUOTED = re.compile(r"<<|\$'|\(\(")
_INTRICATE_WORD = re.compile(r"#|case[ \t\n]")
INERT = re.compile(r"[\w.,:+/@%=-]+")
_DIGITS = re.compile(r"-?[0-9]+")
_OPEN_NAME = re.compile(r"(?:\$[{]?\w{0,255}|[~\\])\Z")


def _quote(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def _unquoted(text: str) -> str:
    return " ".join(word and _quote(word) for word in _BLANKS.split(text))


def _single_quoted(text: str) -> str:
    return text.replace("'", "'\\''")


def _double_quoted(text: str) -> str:
    return f'"{_quote(text)}"'


def _only(pattern: re.Pattern[str]) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not pattern.fullmatch(text):
            raise Invalid(
                f"{brief(text)} can't be quoted safely in or after backquotes, ${{...}}, $((...)), case, "
                "a comment or a here-document; pass it through Environment"
            )
        return text

    return check


class _Hole(NamedTuple):
    slot: Slot
    quote: Callable[[str], str]


class CommandLine:
    """A command line that is read once, and filled for each subjob. Raises Invalid if a quote is open."""

    def __init__(self, template: Template) -> None:
        reader = _Reader(template)
        self._needs_shell = reader.needs_shell
        self._line = reader.line
        self._words = [
            "".join(map(str, word)) if all(isinstance(part, str) for part in word) else word
            for word in paced(reader.words)
            if word
        ]

    def shell_text(self, context: Context) -> str:
        """The line for a shell, in which no filled value is expanded or run."""
        return "".join([p if isinstance(p, str) else p.quote(p.slot.text(context)) for p in self._line])

    def fill(self, context: Context) -> tuple[tuple[str, ...], str]:
        """The words and "", or no words and the shell's line where one is needed."""
        if self._needs_shell:
            return (), self.shell_text(context)
        words: list[str] = []
        for word in self._words:
            if isinstance(word, str):
                words.append(word)
                continue
            pieces: list[str] = []
            for part in word:
                if isinstance(part, str):
                    pieces.append(part)
                elif part.quote is not _unquoted:
                    pieces.append(part.slot.text(context))
                else:
                    for position, piece in enumerate(_BLANKS.split(part.slot.text(context))):
                        if position and pieces:
                            words.append("".join(pieces))
                            pieces = []
                        if piece:
                            pieces.append(piece)
            if pieces:
                words.append("".join(pieces))
        return tuple(words), ""


class _Reader:
    """One pass that gives both the words and the shell's line, since either may turn out to be needed."""

    def __init__(self, template: Template) -> None:
        self.needs_shell = False
        self.line: list[str | _Hole] = []
        self.words: list[list[str | _Hole]] = [[]]
        self._open: list[str] = []  # quotes and parentheses, innermost last
        self._in_word = False
        self._intricate = False
        self._arithmetic = False
        for position, part in enumerate(template):
            if isinstance(part, Slot):
                self._hole(part)
                continue
            at = 0
            while at < len(part):
                pace()
                at += self._step(part, at, before_hole=position + 1 < len(template))
        if not self._intricate and self._open:
            raise Invalid(f"a {self._open[-1]} is never closed; to pass one on, quote it or use a list")

    def _hole(self, slot: Slot) -> None:
        quote: Callable[[str], str]
        if self._intricate:
            last = self.line[-1]
            if isinstance(last, str) and _OPEN_NAME.search(last[-300:]):
                raise Invalid("a placeholder can't be told from the $, ~ or \\ before it; use Environment")
            quote = _only(_DIGITS if self._arithmetic else INERT)
        else:
            quote = {"'": _single_quoted, '"': _double_quoted}.get("".join(self._open[-1:]), _unquoted)
        self.line.append(_Hole(slot, quote))
        self.words[-1].append(_Hole(slot, quote))
        self._in_word = True

    def _emit(self, for_shell: str, in_word: str) -> None:
        self.line.append(for_shell)
        self.words[-1].append(in_word)
        self._in_word = True

    def _step(self, text: str, at: int, before_hole: bool) -> int:
        """Reads one token, and returns its length."""
        if self._intricate:
            self._arithmetic |= text.find("((", at) >= 0 or text.find("$[", at) >= 0
            self.line.append(text[at:])
            return len(text) - at
        inside, char = "".join(self._open[-1:]), text[at]
        if inside == "'" and char != "'":
            end = text.find("'", at)
            piece = text[at:end] if end >= 0 else text[at:]
            self._emit(piece, piece)
            return len(piece)
        if char == inside != "(":
            self._emit(self._open.pop(), "")
            return 1
        if char == "\\":
            return self._backslash(text[at + 1 : at + 2], inside == '"', before_hole)
        if closed := _CLOSED.match(text, at):
            self.needs_shell = True
            self._emit(closed[0], "")
            return len(closed[0])
        if self._is_intricate(text, at, inside):
            self.needs_shell = self._intricate = True
            return 0
        if text.startswith("$(", at):
            self.needs_shell, self._in_word = True, False
            self._open.append("(")
            self.line.append("$(")
            return 2
        if char == "$":
            # A value must not become the name of a variable.
            literal = before_hole and at + 1 == len(text)
            self.needs_shell |= not literal
            self._emit("\\$" if literal else "$", "$")
            return 1
        if ordinary := _ORDINARY.match(text, at):
            self._emit(ordinary[0], ordinary[0])
            return len(ordinary[0])
        if inside == '"':
            self._emit(char, char)
        else:
            self._unquoted(char)
        return 1

    def _is_intricate(self, text: str, at: int, inside: str) -> bool:
        if _INTRICATE.match(text, at):
            return True
        if inside == '"':
            return False
        word = None if self._in_word else _INTRICATE_WORD.match(text, at)
        return bool(_INTRICATE_UNQUOTED.match(text, at) or (word and (word[0] == "#" or self.needs_shell)))

    def _backslash(self, escaped: str, in_double_quotes: bool, before_hole: bool) -> int:
        if escaped == "\n":
            return 2
        if not escaped and before_hole and not in_double_quotes:
            return 1
        if not escaped or (in_double_quotes and escaped not in '$`"\\'):
            self._emit("\\\\", "\\")
            return 1
        self._emit("\\" + escaped, escaped)
        return 2

    def _unquoted(self, char: str) -> None:
        if char in "'\"":
            self._open.append(char)
            self._emit(char, "")
        elif char in " \t\n":
            # A long line that was wrapped in the file is still one command.
            self.line.append(char if self._open else " ")
            self.words.append([])
            self._in_word = False
        elif char in "#~" and self._in_word:
            # Before it may be an empty value, after which a shell would see the start of a word.
            self._emit("\\#" if char == "#" else char, char)
        else:
            self.needs_shell = True
            self._emit(char, char)
            self._in_word = char in "*?[~"
            if char == "(":
                self._open.append(char)
            elif char == ")":
                if not self._open:
                    raise Invalid("a ) has no ( before it; to pass one on, quote it or use a list")
                self._open.pop()
                self._in_word = True
