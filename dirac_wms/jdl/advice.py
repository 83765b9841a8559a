"""Warnings about names that are misspelt, or that would otherwise be ignored in silence."""

from collections.abc import Iterable

from dirac_wms.jdl import dialects, names, tree, values
from dirac_wms.jdl.fields import Entries, Field
from dirac_wms.jdl.placeholders import text_of
from dirac_wms.jdl.source import Warnings

# Looking for the nearest name is slow, and a file with more unknown names than this wasn't typed.
_MOST_SEARCHES = 300
# The usual policies of glideinWMS read it, and it is spelt much like one of ours.
_FOR_POLICIES = ("maxwalltime",)
_PARAMETRIC = ("parametric",), "Parameters"
_BY_EVENTS = ("events",), "Splittable = true"
_WITH_NODES = ("collection", "dag"), "Nodes"
_NEEDS = {
    "ParameterStart": _PARAMETRIC,
    "ParameterStep": _PARAMETRIC,
    "ParameterFactor": _PARAMETRIC,
    "EventsPerJob": _BY_EVENTS,
    "CPUPerEvent": _BY_EVENTS,
    "SizePerEvent": _BY_EVENTS,
    "TargetRunTime": _BY_EVENTS,
    "TargetOutputSize": _BY_EVENTS,
    "Dependencies": _WITH_NODES,
    "DefaultNodeRetryCount": _WITH_NODES,
    "DefaultNodeShallowRetryCount": _WITH_NODES,
    "SplitArguments": (("production", "files"), "Split"),
    "FilesPerJob": (("files",), "a split by files"),
    "BytesPerJob": (("files",), "a split by files"),
}


def _is_catalogued(item: tree.Node) -> bool:
    return not text_of(item) or text_of(item).upper().startswith(("LF:", "LFN:"))


def on_names(groups: Iterable[Entries], kind: str, warnings: Warnings) -> None:
    searched: set[str] = set()
    for entries in groups:
        for key, entry in entries.items():
            known = names.lookup(entry.name)
            if known is None:
                if (
                    key not in searched
                    and key.lower() not in _FOR_POLICIES
                    and len(searched) < _MOST_SEARCHES
                ):
                    searched.add(key)
                    if near := names.nearest(entry.name):
                        warnings.add(entry.place, f"{entry.name} is not a known name; did you mean {near}?")
            elif known.unhonoured:
                if entry.value not in (tree.Text(""), tree.List(())):
                    warnings.add(entry.place, f"{entry.name} has no effect: {known.unhonoured}")
            elif known.name in _NEEDS and kind not in _NEEDS[known.name][0]:
                warnings.add(entry.place, f"{entry.name} has no effect without {_NEEDS[known.name][1]}")
        if (files := entries.get("InputFile")) and not all(map(_is_catalogued, values.flat(files.value))):
            warnings.add(files.place, "InputFile has no effect for a name without LF:; use InputSandbox")
        if dialects.job_type(entries) in ("mpich", "interactive", "checkpointable", "partitionable"):
            warnings.add(entries["JobType"].place, "JobType is only a label: this runs as an ordinary job")


def on_placeholders(fields: Iterable[Field], warnings: Warnings) -> None:
    for source in fields:
        if not source.templates:
            continue
        for text in map(text_of, tree.walk(source.entry.value)):
            for placeholder in source.placeholders.unfilled(text):
                warnings.add(source.entry.place, f"nothing fills {placeholder}, so it is left as it is")
