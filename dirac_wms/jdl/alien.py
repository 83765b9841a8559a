"""AliEn's lists of outputs and of exported attributes, as rules for `translation`."""

import re
from collections.abc import Iterable, Mapping

from dirac_wms.jdl import names, values
from dirac_wms.jdl.fields import Entries, texts_of
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.source import Invalid, Warnings, brief

OUTPUTS = ("Output", "OutputFile", "OutputArchive")
# What `outputs` reads or sets besides those.
OUTPUT_SETTINGS = ("OutputPath", "OutputSandbox", "OutputData", "OutputSE", "StdOutput", "StdError")
_LOGS = {"stdout": "StdOutput", "stderr": "StdError"}
_ONE_PLAIN_COPY = ("disk=1", "noarchive", "no_archive")
_VARIABLE = re.compile(r"[A-Za-z0-9_]+")


def _parts(text: str) -> list[str]:
    return list(filter(None, map(str.strip, text.split(","))))


def _extended(job: Mapping[str, tree.Entry], key: str, items: Iterable[str], by: tree.Entry) -> tree.Entry:
    given = job.get(key)
    earlier = values.flat(given.value) if given else []
    value = tree.List(tuple(dict.fromkeys((*earlier, *map(tree.Text, items)))))
    return tree.Entry(given.name if given else key, value, by.place)


def _output(key: str, text: str) -> tuple[list[str], list[str]]:
    """The files and the storage element, if any, of `archive:a,b@options`. Raises Invalid."""
    listed, _, options = text.partition("@")
    archive, colon, members = listed.partition(":")
    if colon or key == "OutputArchive":
        files = tree.show(tree.literal(_parts(members or archive)[:20]))
        raise Invalid(
            f"the archive {brief(archive)} isn't made; write OutputFile = {files} to keep its files"
        )
    elements = [option for option in _parts(options) if option.lower() not in _ONE_PLAIN_COPY]
    if len(elements) > 1 or any("=" in option or option[0] == "!" for option in elements):
        raise Invalid(
            f"one copy is stored, unlike {brief(options)}; write @disk=1 or one storage element, "
            "and make more copies with `dirac-wms data replicate`"
        )
    return list(values.OUTPUTS.convert(_parts(listed))), elements


def outputs(job: Mapping[str, tree.Entry], warnings: Warnings) -> Entries:
    """They go to the catalogue if the job names a folder or storage for them, and else come back."""
    found: dict[str, list[str]] = {"OutputSandbox": [], "OutputData": []}
    has_folder = bool(texts_of(job.get("OutputPath")))
    elements = texts_of(job.get("OutputSE"))
    entries = {key: job[key] for key in OUTPUTS if key in job}
    for key, entry in entries.items():
        for text in texts_of(entry):
            try:
                files, named = _output(key, text)
                if named and elements and named != elements:
                    raise Invalid("all of a job's files go to the same storage: name it once, in OutputSE")
            except Invalid as cause:
                warnings.refuse(entry.place, f"{entry.name}: {cause}")
                continue
            elements = elements or named
            found["OutputData" if has_folder or "@" in text else "OutputSandbox"] += files
    first = next(iter(entries.values()))
    made = {key: _extended(job, key, files, first) for key, files in found.items() if files}
    if elements and not texts_of(job.get("OutputSE")):
        made["OutputSE"] = _extended(job, "OutputSE", elements, first)
    for log, key in _LOGS.items():
        if key not in job and any(log in files for files in found.values()):
            made[key] = tree.Entry(key, tree.Text(log), first.place)
    return made


def variables(job: Mapping[str, tree.Entry], warnings: Warnings) -> Entries:
    """Each attribute that JDLVariables names is exported, with a list's items joined by `##`."""
    entry, exported = job["JDLVariables"], []
    for name in dict.fromkeys(map(str.upper, texts_of(entry))):
        if not _VARIABLE.fullmatch(name):
            warnings.refuse(entry.place, f"JDLVariables: {brief(name)} can't be the name of a variable")
        elif source := job.get(names.key(name)) or job.get(name.lower()):
            exported.append(f"ALIEN_JDL_{name}={'##'.join(texts_of(source))}")
    return {"Environment": _extended(job, "Environment", exported, entry)} if exported else {}
