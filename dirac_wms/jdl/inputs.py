"""The files that a submission takes from the submitting machine."""

import posixpath
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dirac_wms.core.limits import SUBJOBS
from dirac_wms.core.spec import STEPS
from dirac_wms.jdl import values
from dirac_wms.jdl.fields import Field
from dirac_wms.jdl.job import Fields, Position, value_of
from dirac_wms.jdl.placeholders import FIRST, JOB_ID, Template, render, slots_of
from dirac_wms.jdl.syntax.source import Invalid, Warnings, brief

_MOST_NAMES = 10 * SUBJOBS


class LocalInput(NamedTuple):
    """`key` is what a payload's `input_key(folder, entry)` gives, and `folder` is where the file is.

    The two folders differ only where a node in another folder inherits or borrows the entry.
    """

    key: str
    written: str
    folder: str
    executable: bool  # a program, to be shipped only if such a file lies beside the JDL


def input_key(folder: str, written: str) -> str:
    """The name of a sandbox entry among a submission's inputs."""
    return posixpath.join(folder, written) if folder else written


def _is_local(template: Template) -> bool:
    """False only if what is written before any placeholder rules out a file beside the JDL."""
    start = template[0] if template and isinstance(template[0], str) else ""
    return not values.is_remote(start)


def check_known_in_advance(fields: Fields, is_split_later: bool) -> None:
    """Refuses a local file whose name is known only after the submission that must bring it."""
    if sandbox := fields.get("InputSandbox"):
        for template in filter(_is_local, sandbox.templates):
            if any(is_split_later or slot is JOB_ID for slot in slots_of(template)):
                cause = f"the name {brief(render(template, FIRST))} isn't known until the job is submitted"
                raise sandbox.error(cause, FIRST)


def check_list(fields: Fields, warnings: Warnings) -> None:
    written = value_of(fields, "InputDataListFormat") if "InputDataList" in fields else None
    if written and written.lower() not in ("xml-single", "txt-list"):
        cause = f"InputDataListFormat can be xml-single or txt-list, but not {brief(written)}"
        warnings.refuse(fields["InputDataListFormat"].entry.place, cause)


def _written(source: Field, executable: bool, count: int) -> Iterator[str]:
    templates = list(filter(_is_local, source.templates))
    varying = [template for template in templates if any(slot.varies for slot in slots_of(template))]
    if count * len(varying) > _MOST_NAMES:
        raise source.entry.place.too_large(f"the subjobs name more than {_MOST_NAMES} files of their own")
    for index in range(count if varying else 1):
        context = (index, "%j", ())
        if executable:
            name = source.get(context)
            if name and not name.startswith(("/", "$")):
                yield name
            continue
        try:
            items = [item for item in source.items(context, varying if index else templates) if item]
            yield from values.SANDBOX.convert(items).local
        except Invalid as cause:
            raise source.error(cause, context) from None


def local_inputs(jobs: Iterable[tuple[Fields, Position]], root: Fields, count: int) -> Iterator[LocalInput]:
    """Each key once. A program that is also listed in a sandbox counts as listed."""
    jobs = list(jobs)
    folders: dict[str, str] = {}
    done: set[tuple[Field, str]] = set()
    for name in ("InputSandbox", "Executable", *STEPS):
        for fields, position in jobs:
            source = fields.get(name)
            if source is None or (source, position.folder) in done:
                continue
            done.add((source, position.folder))
            home = "" if source is root.get(name) else position.folder
            for written in _written(source, name != "InputSandbox", count):
                key, folder = input_key(position.folder, written), position.borrowed.get(written, home)
                path = input_key(folder, written)
                if key not in folders:
                    folders[key] = path
                    yield LocalInput(key, written, folder, name != "InputSandbox")
                elif folders[key] != path and name == "InputSandbox":
                    raise source.error(f"{written} is both {folders[key]} and {path}; rename one", FIRST)
