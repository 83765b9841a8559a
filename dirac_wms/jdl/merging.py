"""The merge job of a parent."""

from dataclasses import replace

from dirac_wms.core.spec import MergeRule, Payload
from dirac_wms.jdl import tree, values
from dirac_wms.jdl.expansion import Expansion
from dirac_wms.jdl.fields import Entries, Field, wrong
from dirac_wms.jdl.job import PAYLOAD, Fields, make_payload, value_of
from dirac_wms.jdl.placeholders import JOB_ID, Placeholders, constant, slots_of
from dirac_wms.jdl.source import Invalid, Warnings

_OWN = {
    "MergeExecutable": "Executable",
    "MergeArguments": "Arguments",
    "MergeOutputSandbox": "OutputSandbox",
    "MergeOutputData": "OutputData",
}
_KEPT = ("Environment", "InputSandbox", "InputFile", "OutputSandbox", "OutputSE", "OutputPath")
_KEPT_IF_CONSTANT = ("StdOutput", "StdError", "Container", "DelegatedCredential")
ATTRIBUTES = (*_OWN, "MergeFanIn", "MinSuccessFraction")


def _asked(entries: Entries, warnings: Warnings) -> bool | None:
    entry = entries.get("Merge")
    if entry is None or entry.value in (tree.Text(""), tree.List(())):
        return None
    if isinstance(entry.value, tree.List) or (
        isinstance(entry.value, tree.Text) and ":" in entry.value.value
    ):
        warnings.add(entry.place, "Merge has no effect in AliEn's form: use MergeExecutable, or Merge = true")
        return None
    try:
        return values.boolean(values.written(entry.value))
    except Invalid as cause:
        raise wrong(entry, cause) from None


class Merge:
    def __init__(self, entries: Entries, fields: Fields, expansion: Expansion, lacks_args: bool) -> None:
        whole = {}
        if expansion.events:
            whole = {"%(firstevent)s": constant("0"), "%(nbevents)s": constant(str(expansion.events.total))}
        own = {
            key: Field(entries[key], Placeholders(whole), lacks_args) for key in ATTRIBUTES if key in entries
        }
        fan_in = value_of(own, "MergeFanIn") or 0
        if fan_in == 1:
            raise wrong(entries["MergeFanIn"], "a merge needs at least 2 inputs; 0 merges everything at once")
        self.rule = MergeRule(fan_in, float(value_of(own, "MinSuccessFraction") or 1))
        self.fields = {key: _for_all_subjobs(fields[key]) for key in _KEPT if key in fields}
        # The logs keep their names, and the merge its container, unless each subjob has its own.
        self.fields |= {
            key: fields[key] for key in _KEPT_IF_CONSTANT if key in fields and not fields[key].slots
        }
        self.fields |= {name: own[key] for key, name in _OWN.items() if key in own and _is_set(own[key])}

    def payload(self, job_id: int | str) -> Payload:
        parts = {"executable": ""}
        for key, source in self.fields.items():
            if value := source.get((0, str(job_id), ())):
                parts |= PAYLOAD[key](value)
        return make_payload(parts)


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


def merge_of(
    entries: Entries, fields: Fields, expansion: Expansion, lacks_args: bool, warnings: Warnings
) -> Merge | None:
    asked = _asked(entries, warnings)
    if expansion.kind == "events" and asked is False:
        warnings.add(entries["Merge"].place, "Merge = false has no effect: a job split by events is merged")
    named = "MergeExecutable" in fields and fields["MergeExecutable"].templates not in ([], [()])
    if expansion.kind == "events" or (expansion.kind != "job" and (asked or (named and asked is None))):
        return Merge(entries, fields, expansion, lacks_args)
    why = "a single job has nothing to merge" if expansion.kind == "job" else "no merge is asked for"
    for key in (*ATTRIBUTES, *(["Merge"] if asked else [])):
        if key in entries:
            warnings.add(entries[key].place, f"{entries[key].name} has no effect: {why}")
    return None
