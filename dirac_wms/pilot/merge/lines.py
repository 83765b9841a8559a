"""Joins text files so that no line of one runs into the next."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterable
from typing import IO

Opener = Callable[[str], IO[bytes]]

BOM = codecs.BOM_UTF8
_CHUNK_BYTES = 256 * 1024
# Logs hold the others: bells, backspaces, form feeds and the escapes of colours.
_BINARY = re.compile(rb"[\x00-\x06\x0e-\x1a\x1c-\x1f]")


def plain(path: str) -> IO[bytes]:
    return open(path, "rb")


def is_text(path: str, opener: Opener = plain, utf8: bool = True) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8" if utf8 else "latin-1")()
    try:
        with opener(path) as file:
            while chunk := file.read(_CHUNK_BYTES):
                if _BINARY.search(chunk):
                    return False
                decoder.decode(chunk)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True


def join(paths: Iterable[str], opener: Opener, sink: IO[bytes]) -> None:
    """Only the start of the result keeps a byte order mark."""
    for path in paths:
        with opener(path) as file:
            start = file.read(len(BOM))
            copy(start.removeprefix(BOM) if sink.tell() else start, file, sink)


def append(path: str, sink: IO[bytes], end_line: bool) -> None:
    with open(path, "rb") as file:
        copy(b"", file, sink, b"\n" * end_line)


def copy(start: bytes, rest: IO[bytes], sink: IO[bytes], line_end: bytes = b"\n") -> None:
    """Adds `line_end` if the last line has none."""
    last = start
    sink.write(start)
    while chunk := rest.read(_CHUNK_BYTES):
        sink.write(last := chunk)
    if last.removeprefix(BOM) and not last.endswith(b"\n"):
        sink.write(line_end)
