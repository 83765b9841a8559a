"""Gives subjobs whose OutputData would share a logical name a subfolder each, named by what they cover."""

import hashlib
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

from dirac_wms.core import logical_names
from dirac_wms.jdl.classads.expressions import Budget
from dirac_wms.jdl.fields import Field
from dirac_wms.jdl.job import Fields
from dirac_wms.jdl.placeholders import FIRST, JOB_ID, Context, Slot, Template, constant, render, slots_of
from dirac_wms.jdl.subjobs.expansion import Expansion
from dirac_wms.jdl.syntax.source import Warnings

_PLAIN = re.compile(r"[\w+-][\w.,=+-]{0,59}")
_NOT_PLAIN = re.compile(r"[^\w+-]")
_KEY_CHARACTERS = 200
_UNFIT = re.compile(r"[/*?\[]|^\.+$")
_ANY_FILE = (0, "%j", ("/one/file",)), (0, "%j", ("/another/name",))


def _sets_apart(slot: Slot) -> bool:
    """A name made from the input files is meant to, and the server checks that it does."""
    return slot.distinct or slot.get(_ANY_FILE[0]) != slot.get(_ANY_FILE[1])


def _is_logical(template: Template) -> bool:
    return logical_names.is_logical(render(template, FIRST))


def _last_part(template: Template) -> Template:
    """Only a file's base name goes into its logical name."""
    for index, part in reversed(list(enumerate(template))):
        if isinstance(part, str) and "/" in part:
            return (logical_names.base_name(part), *template[index + 1 :])
    return template


def _shareable(data: Field) -> list[str]:
    """The base names in OutputData that nothing sets apart from another job's."""
    bases = (_last_part(template) for template in data.templates if not _is_logical(template))
    return [
        name for base in bases if not any(map(_sets_apart, slots_of(base))) and (name := render(base, FIRST))
    ]


def subfolder_of_subjobs(fields: Fields, expansion: Expansion, warnings: Warnings) -> Slot | None:
    """Even a lone subjob gets one, so that its names don't depend on how many others there are."""
    path, data = fields.get("OutputPath"), fields.get("OutputData")
    if expansion.kind in ("job", "collection", "dag") or not (data and _shareable(data)):
        return None
    if path and any(map(_sets_apart, path.slots)):
        return None
    return Slot(namer(expansion), distinct=True)


def whole_names_alike(data: Field) -> list[str]:
    """The logical names in OutputData that nothing sets apart from another job's."""
    whole = filter(_is_logical, data.templates)
    return [
        render(each, FIRST)
        for each in whole
        if not any(slot.varies or slot.distinct for slot in slots_of(each))
    ]


def below(folder: str, subfolder: Slot | None) -> Slot | None:
    """A block's folder, with the subjobs' own in it."""
    if not (folder and subfolder):
        return constant(folder) if folder else subfolder
    return Slot(lambda context: posixpath.join(folder, subfolder.text(context)), distinct=True)


def value_folder(value: str) -> str:
    if _PLAIN.fullmatch(value):
        return value
    return f"{_NOT_PLAIN.sub('_', value)[:40]}-{hashlib.sha256(value.encode()).hexdigest()[:8]}"


def namer(expansion: Expansion) -> Callable[[Context], str]:
    if expansion.file_split:
        written = (re.sub("/+", "/", entry) for entry in expansion.file_split.input_data)
        shared = logical_names.shared_folder(written)
        return lambda context: context[2][0].removeprefix(shared) if context[2] else ""
    if expansion.kind == "events":
        return lambda context: f"events-{int(expansion.cover[0].text(context)):015}"
    if expansion.kind == "production":
        return lambda context: expansion.cover[0].text(context).zfill(6)

    def values(context: Context) -> str:
        return "_".join(slot.text(context) for slot in expansion.cover)

    @cache
    def values_will_do() -> bool:
        names = {values((index, "%j", ())) for index in range(expansion.count or 1)}
        return len(names) == expansion.count and all(map(_PLAIN.fullmatch, names))

    return lambda context: values(context) if values_will_do() else f"{context[0]:06}"


def parameter_key(expansion: Expansion, index: int) -> str:
    """Its values, with its index if they don't tell it from the others."""
    key = ", ".join(slot.text((index, "%j", ())) for slot in expansion.cover)
    if len(key) > _KEY_CHARACTERS or not key.isprintable():
        key = hashlib.sha256(key.encode(errors="replace")).hexdigest()
    return key if any(slot.distinct for slot in expansion.cover) else f"{key} at index {index}"


def subfolders_of_nodes(
    names: Sequence[str], nodes: Sequence[Fields], budget: Budget, warnings: Warnings
) -> list[Slot | None]:
    shares = _nodes_share(nodes, budget)
    return [constant(folder_name(name)) if share else None for name, share in zip(names, shares, strict=True)]


def folder_name(node_name: str) -> str:
    plain = _UNFIT.sub("_", node_name)
    if plain == node_name and plain.isprintable() and len(plain.encode()) <= logical_names.MAX_PART_BYTES:
        return plain
    return (
        f"{''.join(filter(str.isprintable, plain))[:50]}-{hashlib.sha256(node_name.encode()).hexdigest()[:8]}"
    )


def _nodes_share(nodes: Sequence[Fields], budget: Budget) -> list[bool]:
    """For each node, whether it is in a folder in which two nodes could write the same name."""
    folders: list[str | None] = []
    writers: dict[str, Counter[Field]] = {}
    for fields in nodes:
        path, data = fields.get("OutputPath"), fields.get("OutputData")
        folders.append(None)
        if data and not (path and path.slots):
            folders[-1] = folder = posixpath.normpath(path.get(FIRST) or "") if path else "."
            writers.setdefault(folder, Counter())[data] += 1
    # Most nodes inherit one OutputData, so it is read once and not for each of them.
    names: dict[Field, set[str]] = {}
    crowded = set()
    for folder, counts in writers.items():
        if counts.total() > 1:
            names |= {data: set(_shareable(data)) for data in counts if data not in names}
            for data in counts:
                budget.spend(len(names[data]), data.entry.place)
            if _overlap([names[data] for data, times in counts.items() for _ in range(min(times, 2))]):
                crowded.add(folder)
    return [folder in crowded for folder in folders]


def _overlap(groups: list[set[str]]) -> bool:
    seen: set[str] = set()
    for group in groups:
        if not seen.isdisjoint(group) or any(map(logical_names.is_pattern, group)):
            return True
        seen |= group
    return False


def had_id_subfolders(fields: Fields) -> bool:
    """Whether, in the first edition, several subjobs of this job each wrote below their own id."""

    def is_distinct(template: Template) -> bool:
        return any(slot.distinct for slot in slots_of(template))

    path, data = fields.get("OutputPath"), fields.get("OutputData")
    if not (path and data) or any(map(is_distinct, path.templates)):
        return False
    return any(each and not is_distinct(each) and not _is_logical(each) for each in data.templates)


def outline(fields: Fields, globs_only: bool = False) -> tuple[str, list[str]]:
    """OutputPath and OutputData, with wildcards for all that differs among subjobs."""

    def with_wildcards(template: Template) -> str:
        marked = "".join(
            p if isinstance(p, str) else "\0" if _differs(p) else p.text(FIRST) for p in template
        )
        return re.sub("\0+", "\0", marked)

    def as_folder(text: str) -> str:
        # A value may have slashes of its own.
        parts = ("**" if p == "\0" else p.replace("\0", "*") + "/**" * ("\0" in p) for p in text.split("/"))
        return "/".join(parts)

    path, data = fields.get("OutputPath"), fields.get("OutputData")
    folder = as_folder(with_wildcards(path.templates[0])) if path and path.templates else ""
    marked = map(with_wildcards, data.templates if data else ())
    entries = (each.rpartition("/") for each in marked if not globs_only or logical_names.is_pattern(each))
    return folder, [
        as_folder(above) + slash + base.replace("\0", "*") for above, slash, base in entries if base
    ]


def _differs(slot: Slot) -> bool:
    return slot.varies or slot is JOB_ID


def names_ids(fields: Fields) -> bool:
    """Whether the JDL asks for job ids in its logical names."""
    return any(JOB_ID in fields[key].slots for key in ("OutputPath", "OutputData") if key in fields)


def names_only_ids(fields: Fields) -> bool:
    """Whether it asks for them in every name."""
    if "OutputData" not in fields:
        return True
    in_path = "OutputPath" in fields and JOB_ID in fields["OutputPath"].slots
    return all(
        JOB_ID in entry or (in_path and not logical_names.is_logical(str(entry[0])))
        for entry in filter(None, fields["OutputData"].templates)
    )
