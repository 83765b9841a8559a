"""The tokens of a JDL file. The parser asks for each, since what a word is depends on where it stands."""

import re

from dirac_wms.core.errors import JdlError
from dirac_wms.core.pacing import pace
from dirac_wms.jdl.syntax.source import Place, Source, brief

# A match takes memory for each repetition of a group, and no other thread runs meanwhile.
_REPEATS = 1000
_BLANKS = re.compile(rf"(?:[\s\u200b\ufeff\x1a]+|#[^\n]*|//[^\n]*|/\*.*?\*/){{0,{_REPEATS}}}", re.DOTALL)
_CURLY = "\u201c\u201d\u201e"
QUOTES = '"' + _CURLY
_IN_STRING = re.compile(rf'[^"\\]*(?:\\.[^"\\]*){{0,{_REPEATS}}}', re.DOTALL)
_IN_CURLY_STRING = re.compile(rf"[^{QUOTES}\\]*(?:\\.[^{QUOTES}\\]*){{0,{_REPEATS}}}", re.DOTALL)
_STRAIGHTEN = str.maketrans(_CURLY + "\u2018\u2019", '"""\'\'')
_IN_NAME = re.compile(rf"[^'\\\n]*(?:\\.[^'\\\n]*){{0,{_REPEATS}}}")
_CURLY_NAME = re.compile("[\u2018\u2019]([^\u2018\u2019\n]*)[\u2018\u2019]")
# `\b`, `\?` and `\1` are left out: in a JDL they are far more often part of a regular expression.
# A long run of octal escapes is cut before a byte that starts a character.
_ESCAPE = re.compile(rf"""\\([ntrf"'\\])|((?:\\[0-3][0-7][0-7]){{1,{_REPEATS}}}(?:\\2[0-7][0-7]){{0,3}})""")
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "f": "\f"}
_WORD = re.compile(rf"\d[\d.]*[ \t]+[A-Za-z]+|[^\s;,{{}}\[\]#'{QUOTES}\u2018\u2019\u200b\x1a]+")
ATTRIBUTE = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_ASSIGNMENT = re.compile(ATTRIBUTE.pattern + r"\s*=(?!=|[?!]=)")
_SOMETHING = re.compile(r"\w+|.", re.DOTALL)


class Scanner:
    """Always rests on the first character of a token, or at the end."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.text = source.text
        self.at = 0
        self.last_end = 0
        self.move(0)

    def _skip(self, offset: int) -> int:
        pace()
        blanks = _BLANKS.match(self.text, offset)
        end = blanks.end() if blanks else offset
        return end if end - offset < _REPEATS else self._end_of(_BLANKS, end)

    def _end_of(self, piece: re.Pattern[str], offset: int) -> int:
        """Of as many such pieces as follow each other."""
        while (found := piece.match(self.text, offset)) and found.end() > offset:
            pace(min(found.end() - offset, _REPEATS) // 10)
            offset = found.end()
        return offset

    def _quoted(self, quotes: str, piece: re.Pattern[str]) -> str | None:
        """What stands between two of these quotes from here, if anything does."""
        text, start = self.text, self.at + 1
        if start > len(text) or text[self.at] not in quotes or not (found := piece.match(text, start)):
            return None
        end = found.end()
        if end - start >= _REPEATS:
            end = self._end_of(piece, end)
        return text[start:end] if end < len(text) and text[end] in quotes else None

    def move(self, offset: int) -> None:
        self.last_end = offset
        self.at = self._skip(offset)

    def place(self) -> Place:
        return Place(self.source, self.at)

    def peek(self) -> str:
        """The next character, or "" at the end."""
        return self.text[self.at : self.at + 1]

    def take(self, token: str) -> bool:
        if found := self.text.startswith(token, self.at):
            self.move(self.at + len(token))
        return found

    def match(self, pattern: re.Pattern[str]) -> str:
        """Takes and returns what `pattern` matches here, or "" if it doesn't."""
        found = pattern.match(self.text, self.at)
        if not found:
            return ""
        self.move(found.end())
        return found[0]

    def expected(self, what: str) -> JdlError:
        if self.text.startswith("/*", self.at):
            return self.place().error("this comment is never closed")
        if found := _SOMETHING.match(self.text, self.at):
            return self.place().error(f"expected {what}, but found {brief(found[0])}")
        return Place(self.source, self.last_end).error(f"expected {what}, but the text ends here")

    def _starts_attribute(self, previous_end: int, offset: int) -> bool:
        return self.text.find("\n", previous_end, offset) >= 0 and bool(_ASSIGNMENT.match(self.text, offset))

    def at_next_attribute(self) -> bool:
        """Whether `Name =` follows, on a later line than the last token."""
        return self._starts_attribute(self.last_end, self.at)

    def word(self, in_list: bool) -> str:
        """Takes an unquoted word if it is a whole value, else returns ""."""
        found = _WORD.match(self.text, self.at)
        if not found or self.text.startswith("/*", self.at):
            return ""
        word = found[0]
        if "//" in word and "://" not in word:
            word = word.partition("//")[0]
        end = self.at + len(word)
        after = self._skip(end)
        follower = self.text[after : after + 1]
        whole = follower in (",}" if in_list else ";]") or self._starts_attribute(end, after)
        if not whole or word.count("(") != word.count(")"):
            return ""
        self.last_end, self.at = end, after
        return word

    def string(self, in_list: bool) -> str:
        start = self.place()
        body = self._quoted('"', _IN_STRING)
        if body is None or "\n" in body:
            other = self._quoted(QUOTES, _IN_CURLY_STRING)
            if other is not None and (body is None or "\n" not in other):
                body = other.translate(_STRAIGHTEN)
        if body is None:
            raise start.error("this string is never closed")
        self.move(self.at + len(body) + 2)
        if "\n" in body:
            if self.peek() not in ";,}])" and not self.at_next_attribute():
                raise start.error("this string is not closed on its line")
            if in_list:
                first, *middle, last = body.split("\n")
                body = "".join([first.rstrip(), *map(str.strip, middle), last.lstrip()])
        return _unescape(body, start)

    def quoted_name(self) -> str:
        """Takes a name in single quotes, else returns ""."""
        start = self.place()
        if (name := self._quoted("'", _IN_NAME)) is not None:
            self.move(self.at + len(name) + 2)
        elif curly := self.match(_CURLY_NAME):
            name = curly[1:-1]
        else:
            return ""
        if not name:
            raise start.error("a name can't be empty; strings take double quotes")
        return _unescape(name, start)


def _escaped(found: re.Match[str]) -> str:
    pace()
    if found[1]:
        return _ESCAPED.get(found[1], found[1])
    data = bytes(int(digits, 8) for digits in found[2].split("\\")[1:])
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def _unescape(body: str, start: Place) -> str:
    if "\\" in body:
        body = _ESCAPE.sub(_escaped, body)
        if "\0" in body:
            raise start.error("a string can't hold a NUL character")
    return body
