"""Tells a text file's format from its name and its start, and merges it in the way of that format.

Only what is known to be mergeable is merged. Joining the lines of XML, HepMC or YODA files gives a file that
looks right and isn't.
"""

from __future__ import annotations

import gzip
import os
import re
import zlib
from collections.abc import Sequence
from typing import IO, cast

from dirac_wms.pilot.merge import NotMergeable, documents, lines, tables
from dirac_wms.pilot.merge.lines import Opener

_EXTENSION = re.compile(r"(?<=.)\.([a-z][a-z0-9]{0,9})$")
_TABLES = ("csv", "tsv", "tab")
_JSON_LINES = ("jsonl", "ndjson")
# These are text in any 8-bit encoding. The others below may be binary, so they must be UTF-8.
_SURELY_TEXT = ("txt", "text", "log", *_TABLES)
_LINES = (
    *(
        "",
        "txt",
        "text",
        "log",
        "out",
        "err",
        "stdout",
        "stderr",
        "dat",
        "data",
        "lst",
        "list",
        "asc",
        "ascii",
    ),
    *("res", "result", "results", "sum", "md5", "sha1", "sha256", "bed", "fa", "fasta", "fq", "fastq", "xyz"),
)
_STRUCTURED = {
    "XML": re.compile(rb"<\?xml|<!DOCTYPE|<LesHouches|<([A-Za-z][\w:.-]*)(?:\s[^<>]*)?>\s*<", re.IGNORECASE),
    "HepMC": re.compile(rb"HepMC::"),
    "YODA": re.compile(rb"(?:# *)?BEGIN YODA_"),
    "PDF or PostScript": re.compile(rb"%PDF-|%!PS"),
    "VCF or SAM": re.compile(rb"##fileformat=|@(?:HD|SQ)\t"),
}
_START_BYTES = 4096


def merge(name: str, paths: Sequence[str], target: str) -> str:
    """Writes `target`, and returns the method. After NotMergeable, what it wrote is of no use."""
    name = os.path.basename(name).lower()
    with open(target, "wb") as sink:
        if not name.endswith(".gz"):
            return _merge_text(name, paths, lines.plain, sink)
        try:
            # With no name or time in it, equal text gives equal bytes.
            with gzip.GzipFile("", "wb", 6, sink, mtime=0) as packed:
                return _merge_text(name.removesuffix(".gz"), paths, _gunzipped, cast("IO[bytes]", packed))
        except (gzip.BadGzipFile, zlib.error, EOFError):
            raise NotMergeable("a part is not a whole gzip file") from None


def _gunzipped(path: str) -> IO[bytes]:
    return cast("IO[bytes]", gzip.open(path, "rb"))


def _merge_text(name: str, paths: Sequence[str], opener: Opener, sink: IO[bytes]) -> str:
    extension = found[1] if (found := _EXTENSION.search(name)) else ""
    if extension not in (*_LINES, *_TABLES, *_JSON_LINES, "json"):
        raise NotMergeable(f"there is no built-in way to merge .{extension} files")
    is_json = True
    for path in paths:
        if not lines.is_text(path, opener, utf8=extension not in _SURELY_TEXT):
            raise NotMergeable("a part is not plain text")
        with opener(path) as file:
            start = file.read(_START_BYTES).removeprefix(lines.BOM).lstrip()
        if kind := next((kind for kind, sign in _STRUCTURED.items() if sign.match(start)), ""):
            raise NotMergeable(f"a part is {kind}, whose lines can't be joined")
        is_json &= start[:1] in b"[{"
    if extension in _TABLES:
        return tables.merge(paths, opener, sink)
    # Under any name, documents of several lines would not be JSON once they were joined.
    if extension == "json" or (extension in _LINES and is_json and documents.span_lines(paths, opener)):
        return documents.merge(paths, opener, sink)
    if extension in _JSON_LINES:
        return documents.merge_lines(paths, opener, sink)
    lines.join(paths, opener, sink)
    return "lines"
