"""Merges JSON documents into one list, and JSON Lines into JSON Lines. Values keep the text that they had."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import IO

from dirac_wms.pilot.merge import NotMergeable, lines
from dirac_wms.pilot.merge.lines import BOM, Opener

# It only checks, so it keeps no object or number.
_CHECKER = json.JSONDecoder(object_pairs_hook=len, parse_float=len, parse_int=len)


def merge(paths: Sequence[str], opener: Opener, sink: IO[bytes]) -> str:
    """Lists give one list of all their items, as one job would have written. Anything else is an item."""
    all_lists = True
    for text in _texts(paths, opener):
        if not _is_json(text):
            return merge_lines(paths, opener, sink)
        all_lists &= text.startswith(b"[")
    separator = b"\n"
    sink.write(b"[")
    for text in _texts(paths, opener):
        if items := text[1:-1].strip() if all_lists else text:
            sink.writelines((separator, items))
            separator = b",\n"
    sink.write(b"\n]\n")
    return "json"


def merge_lines(paths: Sequence[str], opener: Opener, sink: IO[bytes]) -> str:
    for path in paths:
        with opener(path) as file:
            if not all(map(_is_json, filter(None, map(_bare, file)))):
                raise NotMergeable("a part is not valid JSON")
    lines.join(paths, opener, sink)
    return "json lines"


def span_lines(paths: Sequence[str], opener: Opener) -> bool:
    """Whether each is one document, and some take more than a line."""
    spans = False
    for path in paths:
        with opener(path) as file:
            # This spares reading a large log, or a large file of JSON Lines, into memory.
            first = next(filter(None, map(_bare, file)), b"0")
            spans |= first[-1:] in b"[{," and not _is_json(first)
    return spans and all(map(_is_json, _texts(paths, opener)))


def _texts(paths: Sequence[str], opener: Opener) -> Iterator[bytes]:
    """Of those that aren't empty."""
    for path in paths:
        with opener(path) as file:
            if text := _bare(file.read()):
                yield text


def _bare(text: bytes) -> bytes:
    return text.removeprefix(BOM).strip()


def _is_json(text: bytes) -> bool:
    try:
        _CHECKER.decode(text.decode())
    except (ValueError, RecursionError):
        return False
    return True
