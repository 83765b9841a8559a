"""Tells DIRAC's, gLite's and AliEn's JDL apart."""

import re
from collections import Counter
from collections.abc import Iterator

from dirac_wms.core.errors import BadInput
from dirac_wms.jdl import names, values
from dirac_wms.jdl.fields import Entries
from dirac_wms.jdl.placeholders import text_of
from dirac_wms.jdl.syntax import tree

DIALECTS = ("dirac", "glite", "alien")
DIRAC_PLACEHOLDER = re.compile(r"(?<!%)%(?:[snj]|\(\w{1,255}\)s)")
GLITE_PLACEHOLDER = re.compile("_PARAM_")
_DECISIVE = ("virtualorganisation", "shallowretrycount", "nodes", "split", "packages", "ttl")


def mentions(entries: Entries, pattern: re.Pattern[str]) -> Iterator[tree.Entry]:
    """The entries with `pattern` in their values. Comments don't count, nor do lists of parameters."""
    for key, entry in entries.items():
        if not key.lower().startswith("parameters"):
            texts = map(text_of, tree.walk(entry.value))
            if any(map(pattern.search, texts)):
                yield entry


def job_type(entries: Entries) -> str:
    """JobType as written, in lower case."""
    items = values.flat(entries["JobType"].value) if "JobType" in entries else []
    return "".join(map(text_of, items)).strip().lower()


def choose(entries: Entries, wanted: str | None) -> str:
    if wanted:
        if wanted.lower() not in DIALECTS:
            raise BadInput(f"{wanted!r} is not a dialect; use one of {', '.join(DIALECTS)}")
        return wanted.lower()
    if any(mentions(entries, GLITE_PLACEHOLDER)):
        return "glite"
    if job_type(entries) == "parametric" and not any(mentions(entries, DIRAC_PLACEHOLDER)):
        return "glite"
    if any(key == "ParameterFactor" or (key.startswith("parameter") and "." in key) for key in entries):
        return "dirac"
    written = [entry.name.lower() for entry in entries.values()]
    # One borrowed name, such as WholeNodes, must not stop DIRAC's placeholders from being filled.
    if any(mentions(entries, DIRAC_PLACEHOLDER)):
        written = [name for name in written if name in _DECISIVE]
    votes = Counter(map(names.dialect_of, written))
    if votes["glite"] or votes["alien"]:
        return "glite" if votes["glite"] >= votes["alien"] else "alien"
    return "dirac"
