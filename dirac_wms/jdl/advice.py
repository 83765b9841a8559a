"""Finds what a file asks for and won't get. It is refused, unless it can't change what the job does."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import filterfalse

from dirac_wms.jdl import dialects, names, values
from dirac_wms.jdl.fields import Entries, Field, texts_of
from dirac_wms.jdl.placeholders import OF_SPLITS, text_of
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.source import Invalid, Warnings, brief

_PARAMETRIC = ("parametric",), "Parameters"
_BY_EVENTS = ("events",), "Splittable = true"
_WITH_NODES = ("collection", "dag"), "Nodes"
_BY_FILES = ("files",), "a split by files"
# The kinds of description in which each attribute means something, and what asks for those.
_NEEDS = {
    **dict.fromkeys(("ParameterStart", "ParameterStep", "ParameterFactor"), _PARAMETRIC),
    **dict.fromkeys(("FirstEvent", "EventsPerJob", "CPUPerEvent", "SizePerEvent"), _BY_EVENTS),
    **dict.fromkeys(("TargetRunTime", "TargetOutputSize"), _BY_EVENTS),
    **dict.fromkeys(("Dependencies", "DefaultNodeRetryCount", "DefaultNodeShallowRetryCount"), _WITH_NODES),
    **dict.fromkeys(("FilesPerJob", "BytesPerJob"), _BY_FILES),
    "SplitArguments": (("production", "files"), "Split"),
}
_COMPANIONS = {
    "PrologueArguments": "Prologue",
    "EpilogueArguments": "Epilogue",
    "InputDataListFormat": "InputDataList",
    "InputDataQuery": "InputData",
}
_JOB_TYPES = {
    "mpich": "start mpirun in the Executable, and ask for cores with NumberOfProcessors or NodeGroups",
    "interactive": "give the input with StdInput, and follow the output with `dirac-wms logs`",
    "checkpointable": "use CheckpointFiles and CheckpointExitCode",
    "partitionable": "split it with Parameters",
}
_OUR_PLACEHOLDERS = ("%(firstevent)s", "%(nbevents)s", "%(seed)s", "%(index)s")
URL_SCHEMES = ("gsiftp://", "root://", "roots://")
# No job fits in fewer MB, and few nodes have more GB.
_AMBIGUOUS_RAM = 256
_VARIABLE = re.compile(r"\$(?:[A-Za-z_]\w*|\{\w+\})", re.ASCII)
_EMPTY = (tree.Text(""), tree.List(()))


def on_names(groups: Sequence[Entries], kind: str, dialect: str, warnings: Warnings) -> None:
    """`groups` are the root's attributes, and then each node's."""
    root = groups[0]
    for entries in groups:
        is_job = entries is not root or len(groups) == 1

        def is_set(key: str, own: Entries = entries) -> bool:
            entry = own.get(key) or root.get(key)
            return bool(entry and entry.value not in _EMPTY)

        for key, entry in entries.items():
            known = None if entry.role else names.lookup(key)
            if known is None or entry.value in _EMPTY:
                continue
            if known.unhonoured:
                _on_unhonoured(known, entry, is_set(known.unless), warnings)
            elif known.name in _NEEDS and kind not in _NEEDS[known.name][0]:
                say = warnings.add if _is_idle(known.name, root) else warnings.refuse
                say(entry.place, f"{entry.name} has no effect without {_NEEDS[known.name][1]}")
            elif key in _COMPANIONS and is_job and not is_set(_COMPANIONS[key]):
                warnings.refuse(entry.place, f"{entry.name} has no effect without {_COMPANIONS[key]}")
        for key, lacked in _idle_metadata(entries, is_set) if is_job else ():
            warnings.refuse(entries[key].place, f"{entries[key].name} has no effect without {lacked}")
        if "Memory" in entries and not is_set("MinRAM") and (cause := ambiguous_ram(entries["Memory"])):
            warnings.refuse(entries["Memory"].place, cause)
        _on_inputs(entries, warnings)
        if dialect == "glite":
            _on_variables(entries, is_set("Container"), warnings)
        job_type = dialects.job_type(entries)
        if job_type in _JOB_TYPES and (dialect == "glite" or job_type == "mpich"):
            cause = f"JobType is only a label, so this would be an ordinary job: {_JOB_TYPES[job_type]}"
            warnings.refuse(entries["JobType"].place, cause)


def _idle_metadata(entries: Entries, is_set: Callable[[str], bool]) -> Iterator[tuple[str, str]]:
    """Each attribute with what it lacks."""
    for key in ("OutputMetadata", "InheritMetadata"):
        if [text.lower() for text in texts_of(entries.get(key))] in ([], ["false"], ["[]"]):
            continue
        if not (is_set("OutputData") or is_set("MergeOutputData")):
            yield key, "OutputData or MergeOutputData"
        elif key == "InheritMetadata" and not is_set("InputData"):
            yield key, "InputData"


def _on_unhonoured(known: names.Attribute, entry: tree.Entry, is_replaced: bool, warnings: Warnings) -> None:
    if known.name == "OutputArchive":
        return  # `alien.outputs` refuses each archive, with its files
    if known.met and all(re.fullmatch(known.met, text, re.IGNORECASE) for text in texts_of(entry)):
        return
    say = warnings.refuse if known.refused and not is_replaced else warnings.add
    say(entry.place, f"{entry.name} has no effect: {known.unhonoured}")


def _is_idle(name: str, root: Entries) -> bool:
    """Whether the job is the one that was meant, although this attribute does nothing."""
    if _NEEDS[name] is _BY_EVENTS:
        return "Splittable" in root and name != "FirstEvent"
    return name.startswith("DefaultNode")


def ambiguous_ram(entry: tree.Entry) -> str:
    """Why this MaxRAM can't be understood, if it can't."""
    try:
        amount = values.number(values.written_number(entry.value)) if entry.name.lower() == "maxram" else 0
    except Invalid:
        return ""
    if not 0 < amount <= _AMBIGUOUS_RAM:
        return ""
    number = f"{float(amount):g}"
    return f'MaxRAM is in GB in DIRAC 8, and in MB in DIRAC 9: write Memory = "{number}GB" or "{number}MB"'


def _on_inputs(entries: Entries, warnings: Warnings) -> None:
    for text in texts_of(entries.get("InputFile")):
        if not values.is_catalogued(text):
            cause = "InputFile has no effect for a name without LF:; use InputSandbox"
            warnings.refuse(entries["InputFile"].place, cause)
    for text in texts_of(entries.get("InputSandbox")):
        if values.is_remote(text) and not (values.is_catalogued(text) or text.startswith(URL_SCHEMES)):
            cause = (
                f"InputSandbox names {brief(text)}, but only LFN:, {', '.join(URL_SCHEMES)} can be fetched"
            )
            warnings.refuse(entries["InputSandbox"].place, cause)


def _on_variables(entries: Entries, in_image: bool, warnings: Warnings) -> None:
    """gLite has a shell expand them, as in `PATH=.:$PATH`. Here only that one is, and only in a container."""
    for text in texts_of(entries.get("Environment")):
        if found := _VARIABLE.search(text.replace("$PATH", "") if in_image and text[:5] == "PATH=" else text):
            cause = (
                f"Environment is text here, so {brief(found[0])} wouldn't be expanded: set that variable in "
                "your script, or keep the text with --dialect dirac"
            )
            warnings.refuse(entries["Environment"].place, cause)
            return


def on_placeholders(fields: Iterable[Field], is_split: bool, warnings: Warnings) -> None:
    """In a split job, one of ours or a near miss of one is surely meant. Any other may be a program's."""
    seen: set[str] = set()
    for source in fields:
        if not source.is_converted:
            continue
        for text in map(text_of, tree.walk(source.entry.value)):
            for one in () if is_split else filterfalse(source.placeholders.slot, OF_SPLITS.findall(text)):
                cause = f"nothing fills {one} in what isn't split: write its value, or %{one} for the text"
                warnings.refuse(source.entry.place, cause)
            for placeholder in source.placeholders.unfilled(text):
                if placeholder in seen:
                    continue
                seen.add(placeholder)
                cause = f"nothing fills {placeholder}"
                if is_split and (len(seen) > 100 or _looks_ours(placeholder, source)):
                    escape = f"; for the text itself write %{placeholder}" * placeholder.startswith("%")
                    warnings.refuse(source.entry.place, f"{cause} here{escape}")
                else:
                    warnings.add(source.entry.place, f"{cause}, so it is left as it is")


def _looks_ours(placeholder: str, source: Field) -> bool:
    if placeholder.startswith("#"):
        return True
    known = [one[2:-2] for one in (*_OUR_PLACEHOLDERS, *source.placeholders.names[:1000])]
    return bool(difflib.get_close_matches(placeholder[2:-2].lower(), known, n=1, cutoff=0.75))
