"""Joins pieces of JDL, such as a job category and what a user adds to it."""

from collections.abc import Iterable
from dataclasses import replace

from dirac_wms.jdl import names, values
from dirac_wms.jdl.fields import Entries, Field, by_key
from dirac_wms.jdl.placeholders import Placeholders
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.parser import parse_file
from dirac_wms.jdl.syntax.source import Source, Warnings
from dirac_wms.jdl.translation import as_list

_ADDED_UP = ("Environment", "InputSandbox")


def read_piece(text: str, name: str) -> Entries:
    """Its attributes, each checked by itself, since it needn't be a whole job. Raises JdlError."""
    if not text.strip():
        return {}
    entries = by_key(parse_file(Source(name, text), Warnings()).entries, Warnings())
    for entry in entries.values():
        if "%" not in tree.show(entry.value):
            Field(entry, Placeholders())
    return entries


def overlay(pieces: Iterable[Entries]) -> str:
    """A later piece overrules an earlier one, but adds to its Environment and InputSandbox."""
    joined: Entries = {}
    for piece in pieces:
        for key, entry in piece.items():
            if key in joined and names.key(key) in _ADDED_UP:
                items = tuple(
                    item for one in (joined[key], entry) for item in values.flat(as_list(key, one).value)
                )
                entry = replace(entry, value=tree.List(items))
            joined[key] = entry
    return tree.show_file(tree.Record(tuple(joined.values())))
