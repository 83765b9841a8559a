"""Refuses the names that look like misspellings of known ones."""

from collections.abc import Sequence

from dirac_wms.jdl import names, values
from dirac_wms.jdl.classads.expressions import reference_of
from dirac_wms.jdl.fields import Entries, texts_of
from dirac_wms.jdl.subjobs import parameters
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.parser import meaning
from dirac_wms.jdl.syntax.source import Warnings

# Looking for the nearest name is slow, and a file with more unknown names than this wasn't typed.
MOST_SEARCHES = 300
# The usual policies of glideinWMS read it, and it is spelt much like one of ours.
_FOR_POLICIES = ("maxwalltime",)


def check(groups: Sequence[Entries], used: set[str], warnings: Warnings) -> None:
    """`groups` are the root's attributes and each node's. Nodes refer to the lower-case names in `used`."""
    unknown: Entries = {}
    for entries in groups:
        for key, entry in entries.items():
            if not (entry.role or key in _FOR_POLICIES or key in used or names.lookup(key)):
                unknown.setdefault(key, entry)
    if len(unknown) <= MOST_SEARCHES:
        unknown = {key: entry for key, entry in unknown.items() if names.nearest(key)}
    referred = _referred(groups) if unknown else set()
    for number, entry in enumerate(entry for key, entry in unknown.items() if key not in referred):
        if number == MOST_SEARCHES:
            cause = f"more than {MOST_SEARCHES} names are unknown, too many to check for misspellings"
            warnings.refuse(entry.place, f"{cause}: list your own in CustomAttributes")
            break
        if not (known := names.lookup(near := names.nearest(entry.name.lower()))):
            continue
        cause = f"{entry.name} is not a known name; did you mean {near}?"
        if known.unhonoured and not known.refused:
            warnings.add(entry.place, cause)
        else:
            declaration = f"CustomAttributes = {tree.show(tree.literal([entry.name]))}"
            warnings.refuse(entry.place, f"{cause} If it is your own, add {declaration}")


def _referred(groups: Sequence[Entries]) -> set[str]:
    """In lower case, the job's own attributes that something in the file reads."""
    found = set(parameters.sequences(groups[0]))
    for entries in groups:
        found.update(map(str.lower, texts_of(entries.get("JDLVariables"))))
        for key, entry in entries.items():
            known = None if entry.role else names.lookup(key)
            if known and known.kind is not values.EXPRESSION:
                continue
            node = entry.value
            if known and isinstance(node, tree.Text):
                node = tree.Word(node.value)
            for part in tree.walk(meaning(node)):
                if (reference := reference_of(part)) and reference[0] in ("my", "self"):
                    found.update({reference[1].lower()} - {key})
    return found
