"""Merges CSV and TSV files under one header.

A header is a first line that is the same in every part and isn't all numbers. Comments and a title that
every part has above it stand once too. A line that could as well be a row, as `events,100` above
`accepted,37`, leaves the table in parts.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import filterfalse, takewhile
from typing import IO

from dirac_wms.pilot.merge import NotMergeable, lines
from dirac_wms.pilot.merge.lines import BOM, Opener

_HEAD_LINES = 200
_HEAD_BYTES = 16 * 1024 * 1024
_SEPARATOR = re.compile(rb"[,;\t|]")
_YEAR = re.compile(rb"(?:19|20)(?!00)\d\d")


def merge(paths: Sequence[str], opener: Opener, sink: IO[bytes]) -> str:
    header, comments = _shared_head(paths, opener)
    for path in paths:
        with opener(path) as file:
            head = _head(file)
            line_end = b"\r\n" if head[:1] and head[0].endswith(b"\r\n") else b"\n"
            if any(map(_bare, head)):
                kept = _below(head, len(header), comments) if sink.tell() else head
                lines.copy(b"".join(kept), file, sink, line_end)
    return "table" if header or comments else "lines"


def _shared_head(paths: Sequence[str], opener: Opener) -> tuple[list[bytes], set[bytes]]:
    """The rows of the header, and the comments above it that every part has."""
    shared: list[bytes] | None = None
    comments: set[bytes] = set()
    # Of any part: its first rows, and the rows of words alone above its first number.
    longest: list[bytes] = []
    wordiest: list[bytes] = []
    columns: dict[tuple[bytes, ...], bytes] = {}
    for path in paths:
        with opener(path) as file:
            head = list(filter(None, map(_bare, _head(file))))
        if not head:
            continue
        if b"\r" in head[0]:
            raise NotMergeable("a part's lines end in a carriage return alone")
        own, rows = set(takewhile(_is_comment, head)), list(filterfalse(_is_comment, head))
        comments = own if shared is None else comments & own
        shared = rows if shared is None else [row for row, _ in takewhile(_alike, zip(shared, rows))]
        words = list(takewhile(lambda row: not _numbers(row), rows))
        longest, wordiest = max(longest, rows, key=len), max(wordiest, words * (words != rows), key=len)
        if words and columns.setdefault(tuple(sorted(_fields(words[0]))), words[0]) != words[0]:
            raise NotMergeable("the parts have their columns in different orders")
    header = _header(shared or [], longest, named_in_comment=any(map(_SEPARATOR.search, comments)))
    if header and _numbers(header[-1]) and _is_like_rows(header[-1], longest[len(header) :]):
        raise NotMergeable("each part begins with the same line, whose numbers may be column names or data")
    if len(wordiest) > len(header) and all(_is_title(row, longest) for row in header):
        raise NotMergeable("the parts have different headers")
    if len(longest) == len(header) == len(_fields(b"".join(header))) == 1:
        raise NotMergeable("each part is the same one word, which may be a header or data")
    if header and len(header) < min(len(wordiest), len(shared or ())):
        raise NotMergeable("the row below the header is the same in every part, so it may be units or data")
    return header, comments


def _header(shared: list[bytes], longest: list[bytes], named_in_comment: bool) -> list[bytes]:
    """Any title, and the names of the columns."""
    title = list(takewhile(lambda row: _is_title(row, longest), shared))
    for row in shared[len(title) :][:1]:
        # A row with a number is data if NumPy has named the columns, or if no part has another row.
        may_hold_numbers = not named_in_comment and len(longest) > len(title) + 1
        if not _numbers(row) or (may_hold_numbers and _numbers(row) < len(_fields(row))):
            return [*title, row]
    return title


def _is_like_rows(line: bytes, rows: list[bytes]) -> bool:
    """Whether a line with numbers could be one of the rows: they aren't years, and no word heads numbers."""
    if all(_YEAR.fullmatch(field) for field in _fields(line) if _is_number(field)):
        return False
    columns = zip(*map(_SEPARATOR.split, (line, *rows)))
    return not any(
        _fields(top) and not _numbers(top) and all(map(_numbers, cells)) for top, *cells in columns
    )


def _is_title(row: bytes, table: list[bytes]) -> bool:
    """A line of one cell above a table of several."""
    is_one_cell = not _numbers(row) and not _SEPARATOR.search(row.rstrip(b",;\t|"))
    return is_one_cell and any(len(_fields(other)) > 1 for other in table)


def _below(head: list[bytes], header_rows: int, comments: set[bytes]) -> list[bytes]:
    """What follows the header in a part's first lines, and the comments that are its own."""
    kept = []
    for number, line in enumerate(head):
        row = _bare(line)
        if _is_comment(row):
            kept += [] if row in comments else [line.removeprefix(BOM)]
        elif row and not header_rows:
            return [*kept, line.removeprefix(BOM), *head[number + 1 :]]
        elif row:
            header_rows -= 1
    return kept


def _head(file: IO[bytes]) -> list[bytes]:
    head: list[bytes] = []
    room = _HEAD_BYTES
    while room and len(head) < _HEAD_LINES and (line := file.readline(room)):
        head.append(line)
        room -= len(line)
    return head


def _bare(line: bytes) -> bytes:
    return line.removeprefix(BOM).rstrip(b"\r\n")


def _alike(pair: tuple[bytes, bytes]) -> bool:
    return pair[0] == pair[1]


def _is_comment(row: bytes) -> bool:
    return row.startswith(b"#")


def _fields(row: bytes) -> list[bytes]:
    return list(filter(None, (field.strip(b" \"'") for field in _SEPARATOR.split(row))))


def _numbers(row: bytes) -> int:
    if _SEPARATOR.match(row):
        return 0  # pandas gives its index no name, and columns with none their numbers
    return sum(all(map(_is_number, field.split())) for field in _fields(row))


def _is_number(word: bytes) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
