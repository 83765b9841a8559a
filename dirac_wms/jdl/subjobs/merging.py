"""The merge job of a parent."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from glob import has_magic
from typing import Any

from dirac_wms.core import metadata
from dirac_wms.core.campaigns.splitting import EventRange
from dirac_wms.core.logical_names import is_logical
from dirac_wms.core.spec import JOB_INFO, MergeRule, Payload
from dirac_wms.jdl import advice, values
from dirac_wms.jdl.fields import Entries, Field, wrong
from dirac_wms.jdl.job import PAYLOAD, Fields, Position, make_payload, value_of
from dirac_wms.jdl.placeholders import FIRST, JOB_ID, Placeholders, Slot, constant, slots_of
from dirac_wms.jdl.subjobs.expansion import Expansion
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.source import Invalid, Warnings, brief

_OWN = {
    "MergeExecutable": "Executable",
    "MergeArguments": "Arguments",
    "MergeOutputSandbox": "OutputSandbox",
    "MergeOutputData": "OutputData",
}
_KEPT = ("Environment", "InputSandbox", "InputFile", "OutputSandbox", "OutputSE", "OutputPath")
_KEPT_IF_CONSTANT = ("StdOutput", "StdError", "Container", "DelegatedCredential", "UnpackInputSandbox")
_LOGS = {"StdOutput": "std.out", "StdError": "std.err"}
_LOG_NAME = re.compile(r"std[._-]?(?:out|err)|\.(?:out|err|log)$", re.IGNORECASE)
_DATA_NAME = re.compile(
    r"\.(?:csv|tsv|json|jsonl|ndjson|gz|xml|lhe|hepmc3?|yoda|root|ya?ml|sam|bam|vcf)$", re.IGNORECASE
)
# Each is compared with every declared output.
_MOST_COMPARED = 20
ATTRIBUTES = (*_OWN, "MergeFanIn", "MergeAssociative", "MinSuccessFraction")


def _asked(entries: Entries, warnings: Warnings) -> bool | None:
    entry = entries.get("Merge")
    if entry is None or entry.value in (tree.Text(""), tree.List(())):
        return None
    if isinstance(entry.value, tree.List) or (
        isinstance(entry.value, tree.Text) and ":" in entry.value.value
    ):
        warnings.refuse(
            entry.place, "Merge can't be done in AliEn's form: use MergeExecutable, or Merge = true"
        )
        return None
    try:
        return values.boolean(values.written(entry.value))
    except Invalid as cause:
        raise wrong(entry, cause) from None


class Merge:
    def __init__(
        self, entries: Entries, fields: Fields, expansion: Expansion, lacks_args: bool, warnings: Warnings
    ) -> None:
        self.names_outputs = "MergeOutputSandbox" in entries
        self.events = expansion.events
        self._root_metadata = fields.get("OutputMetadata")
        self._warnings = warnings
        self._surroundings: dict[str, Any] = {}
        whole = expansion.placeholders.fixed
        if events := self.events:
            # In place of input files, a merge's context has the first and the number of its events.
            total = tuple(map(str, events.sample))
            whole |= {
                "%(firstevent)s": Slot(lambda context: (context[2] or total)[0], varies=False),
                "%(nbevents)s": Slot(lambda context: (context[2] or total)[1], varies=False),
            }
        own = {
            key: Field(entries[key], Placeholders(whole), lacks_args) for key in ATTRIBUTES if key in entries
        }
        advice.on_placeholders(own.values(), False, warnings)
        fan_in = value_of(own, "MergeFanIn") or 0
        if fan_in == 1:
            raise wrong(entries["MergeFanIn"], "a merge needs at least 2 inputs; 0 merges everything at once")
        self.fields = {key: _for_all_subjobs(fields[key]) for key in _KEPT if key in fields}
        # The logs keep their names, and the merge its container, unless each subjob has its own.
        self.fields |= {
            key: fields[key] for key in _KEPT_IF_CONSTANT if key in fields and not fields[key].slots
        }
        self.fields |= {name: own[key] for key, name in _OWN.items() if key in own and _is_set(own[key])}
        self.has_program = "Executable" in self.fields
        if "OutputData" in self.fields:
            self.fields |= _metadata_of_whole(fields, Placeholders(whole))
        self.is_associative = bool(value_of(own, "MergeAssociative"))
        if fan_in and self.has_program and not self.is_associative:
            fan_in = 0
            warnings.add(
                entries["MergeFanIn"].place,
                "MergeFanIn: the MergeExecutable runs once on all the files, since a tree would get a mean "
                "or a count wrong. If it gives the same on its own results, add MergeAssociative = true",
            )
        self.rule = MergeRule(fan_in, float(value_of(own, "MinSuccessFraction") or 1))
        self._results = [own[key] for key in ("MergeOutputSandbox", "MergeOutputData") if key in own]
        if "Nodes" not in entries:
            self.note_nodes([fields])

    def note_nodes(self, nodes: Sequence[Fields]) -> None:
        """Learns what the subjobs declare as their outputs."""
        logs = {name for key, default in _LOGS.items() for name in (default, *_declared(nodes, key))}
        sandbox = [name for name in _declared(nodes, "OutputSandbox") if name not in (*logs, JOB_INFO)]
        self.subjob_data = _declared(nodes, "OutputData")
        declared, self._sandbox = [*sandbox, *self.subjob_data], _declared(nodes, "OutputSandbox")
        self.has_outputs = bool(declared)
        own = dict.fromkeys(fields.get("OutputMetadata") for fields in nodes)
        self._node_metadata = [each for each in own if each and each is not self._root_metadata]
        for name in _declared(nodes, "StdOutput") if self.has_program and declared else ():
            if name in self._sandbox and not (self.prints_data(name) or _LOG_NAME.search(name)):
                cause = (
                    f"{name} could be a log or data for the MergeExecutable. For a log, leave it out of "
                    f"OutputSandbox, since it comes back anyway. For data, write >{name} in Arguments instead"
                )
                source = next(fields["StdOutput"] for fields in nodes if "StdOutput" in fields)
                self._warnings.refuse(source.entry.place, f"StdOutput: {cause}")
        for source in () if self.has_program else self._results:
            for name in local_names(source.get(FIRST) or ())[:_MOST_COMPARED]:
                if name not in logs and not any(_may_be(name, entry) for entry in declared):
                    cause = f"no subjob has an output called {brief(name)}, so it takes a MergeExecutable"
                    self._warnings.refuse(source.entry.place, f"{source.entry.name}: {cause}")

    def place(self, position: Position, subfolder: str) -> None:
        """For the merge of a value or a node."""
        self._surroundings = {
            "folder": position.folder,
            "node_inputs": position.node_inputs,
            "output_subfolder": subfolder,
        }

    def prints_data(self, stdout: str) -> bool:
        """Whether a subjob's standard output of this name is a result, and no log."""
        if any(
            fnmatchcase(stdout, entry)
            for entry in self.subjob_data
            if not has_magic(entry) or _DATA_NAME.search(stdout)
        ):
            return stdout != _LOGS["StdOutput"]
        is_declared = any(fnmatchcase(stdout, entry) for entry in self._sandbox)
        return bool(_DATA_NAME.search(stdout)) and (
            is_declared or not (self.has_program and self.has_outputs)
        )

    def payload(self, job_id: int | str, events: EventRange | None = None) -> Payload:
        """`events` are those that it is given, if they aren't all."""
        parts: dict[str, Any] = {"executable": "", **self._surroundings}
        if events:
            parts["first_event"], parts["events"] = events
        for key, source in self.fields.items():
            if value := source.get((0, str(job_id), tuple(map(str, events or ())))):
                parts |= PAYLOAD[key](value)
        for node in self._node_metadata if "output_metadata" in parts else ():
            shared = metadata.common(dict(parts["output_metadata"]), dict(node.get(FIRST) or ()))
            parts["output_metadata"] = tuple(shared.items())
        if parts.get("inherits_metadata"):
            given = (source.get(FIRST) for source in (self._root_metadata, *self._node_metadata) if source)
            parts["withheld_metadata"] = tuple(
                sorted({key.lower() for pairs in given for key, _ in pairs or ()})
            )
        return make_payload(parts)


def local_names(entries: Iterable[str]) -> list[str]:
    """Where a payload leaves the files that these entries of OutputData or OutputSandbox name."""
    return [posixpath.basename(name) if is_logical(name) else posixpath.normpath(name) for name in entries]


def _declared(nodes: Sequence[Fields], key: str) -> list[str]:
    """Each entry once, with `*` for its placeholders."""
    sources = dict.fromkeys(fields[key] for fields in nodes if key in fields)
    texts = (
        "".join(part if isinstance(part, str) else "*" for part in template)
        for source in sources
        for template in source.templates
    )
    return list(dict.fromkeys(local_names(filter(None, texts))))


def _may_be(result: str, output: str) -> bool:
    """Whether the built-in merge of this declared output can leave that file."""
    wanted, made = posixpath.basename(result), posixpath.basename(output)
    is_in_folder = "." not in made.lstrip(".") or f"{result}/".startswith(f"{output}/")
    holds = output.startswith(f"{result}/") or result == "."
    names = (wanted, wanted.removesuffix(".tar"))
    return (
        is_in_folder
        or holds
        or has_magic(result)
        or made in names
        or any(fnmatchcase(name, made) for name in names)
    )


def _is_set(source: Field) -> bool:
    """An empty string is no setting, but a list of one empty word is an argument."""
    is_word_list = source.kind is values.COMMAND_LINE and isinstance(source.entry.value, tree.List)
    return is_word_list or source.templates != [()]


def _for_all_subjobs(source: Field) -> Field:
    """What differs by subjob is `*` in OutputSandbox, is cut from OutputPath, and is left out elsewhere."""
    if all(slot is JOB_ID for slot in source.slots):
        return source
    texts = []
    for template in source.templates:
        # NUL marks the spot, since no text holds one.
        parts = (
            "%j" if p is JOB_ID else p.replace("%j", "%%j") if isinstance(p, str) else "\0" for p in template
        )
        text = "".join(parts)
        if source.name == "OutputSandbox":
            texts.append(text.replace("\0", "*"))
        elif all(slot is JOB_ID for slot in slots_of(template)):
            texts.append(text)
        elif source.name == "OutputPath":
            texts.append(text.partition("\0")[0].rpartition("/")[0])
    return Field(replace(source.entry, value=tree.literal(texts)), Placeholders())


def _metadata_of_whole(fields: Fields, placeholders: Placeholders) -> dict[str, Field]:
    """What one job would have had: a key whose placeholder only a subjob can fill is left out."""
    kept = {key: fields[key] for key in ("InheritMetadata",) if key in fields and not fields[key].slots}
    if (source := fields.get("OutputMetadata")) and isinstance(record := source.entry.value, tree.Record):
        of_whole = {source.placeholders.slot(name) for name in placeholders.names}
        entries = (e for e in record.entries if of_whole.issuperset(source.placeholders.slots_in(e.value)))
        # The subjobs' `%%n` stands for the text `%n`, and must do so here too.
        slots = {name: slot for name in placeholders.names if (slot := placeholders.slot(name))}
        slots |= {"%n": constant("%n")} if source.placeholders.slot("%n") else {}
        entry = replace(source.entry, value=tree.Record(tuple(entries)))
        kept["OutputMetadata"] = Field(entry, Placeholders(slots))
    return kept


def merge_of(
    entries: Entries, fields: Fields, expansion: Expansion, lacks_args: bool, warnings: Warnings
) -> Merge | None:
    asked = _asked(entries, warnings)
    if expansion.kind == "events" and asked is False:
        warnings.refuse(
            entries["Merge"].place,
            "a job split by events is always merged: leave Merge out, and `output --subjobs` gives the parts",
        )
    named = "MergeExecutable" in fields and fields["MergeExecutable"].templates not in ([], [()])
    if expansion.kind == "events" or (expansion.kind != "job" and (asked or (named and asked is None))):
        return Merge(entries, fields, expansion, lacks_args, warnings)
    why = (
        "a single job has nothing to merge"
        if expansion.kind == "job"
        else "add Merge = true, or leave it out"
    )
    # With Merge = false, the user has said what is meant.
    complain = warnings.add if asked is False else warnings.refuse
    for key in (*ATTRIBUTES, *(["Merge"] if asked else [])):
        if key in entries and entries[key].value not in (tree.Text(""), tree.List(())):
            complain(entries[key].place, f"{entries[key].name} has no effect without a merge: {why}")
    return None
