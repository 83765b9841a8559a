"""A job as its owner describes it, before it is submitted."""

import inspect
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self, Unpack

from dirac_wms import jdl
from dirac_wms.client.client import Client
from dirac_wms.client.handle import JobHandle
from dirac_wms.client.jdl_writer import DIALECT, write_jdl
from dirac_wms.client.keywords import Keywords, jdl_attributes, settled
from dirac_wms.client.progress import Forwarder
from dirac_wms.client.transfer.submission import Draft, find_inputs, submit_drafts
from dirac_wms.core.errors import BadInput, JdlError
from dirac_wms.core.text import plural
from dirac_wms.jdl import names
from dirac_wms.jdl.dialects import GLITE_PLACEHOLDER
from dirac_wms.jdl.placeholders import ARGUMENT, text_of
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.parser import parse_file
from dirac_wms.jdl.syntax.source import Source, Warnings

_NAME = "job.jdl"
# Nobody has seen the lines that were written from keywords.
_PLACE = re.compile(r"\A.*?:[0-9]+:[0-9]+: ")
_NO_ESCAPE = {"glite": GLITE_PLACEHOLDER, "alien": ARGUMENT}


class Job:
    """A checked description of one job or of a campaign. It never changes, and needs no server.

    Each keyword is a JDL attribute's name in snake case, and `attributes` takes any other. Relative input
    files are in `folder`, which is by default the current one.
    """

    def __init__(self, *, folder: str | os.PathLike[str] = ".", **keywords: Unpack[Keywords]) -> None:
        self._build(None, Path(folder).absolute(), settled(keywords, Keywords.__annotations__))

    @classmethod
    def from_jdl(cls, text: str, *, folder: str | os.PathLike[str] = ".", dialect: str | None = None) -> Self:
        return cls._of(Draft(jdl.parse(text, _NAME, dialect), _NAME, Path(folder).absolute()))

    @classmethod
    def from_file(
        cls, path: str | os.PathLike[str], *, args: Sequence[str] = (), dialect: str | None = None
    ) -> Self:
        """Its input files are found as `dirac-wms submit` finds them. `args` fill `$1`, `$2`."""
        return cls._of(Draft(jdl.load(path, dialect, args), os.path.abspath(path)))

    @classmethod
    def _of(cls, base: Draft) -> Self:
        return cls.__new__(cls)._build(base, base.folder, {})

    def _build(self, base: Draft | None, folder: Path | None, keywords: dict[str, object]) -> Self:
        self._base, self._keywords = base, keywords
        if base and not keywords:
            self._draft, self._warnings = base, base.description.warnings
            return self
        name, dialect = (base.name, base.description.dialect) if base else (_NAME, DIALECT)
        try:
            description = jdl.parse(_text(base, jdl_attributes(keywords)), name, dialect)
        except BadInput as error:
            raise type(error)(_PLACE.sub("", error.message)) from None
        self._draft = Draft(description, name, folder)
        self._warnings = [_PLACE.sub("", warning) for warning in description.warnings]
        return self

    def replace(self, **keywords: Unpack[Keywords]) -> Self:
        """A copy with other values. None takes one away, and `attributes` are added to the earlier ones."""
        new = settled(keywords, Keywords.__annotations__)
        earlier, added = self._keywords.get("attributes"), new.get("attributes")
        if isinstance(earlier, dict) and isinstance(added, dict):
            new["attributes"] = earlier | added
        return type(self).__new__(type(self))._build(self._base, self._draft.folder, self._keywords | new)

    @cached_property
    def jdl(self) -> str:
        """Text for a JDL file. A comment names the dialect if the reader wouldn't tell it by itself."""
        description = self._draft.description
        with suppress(JdlError):
            if jdl.parse(description.text).dialect == description.dialect:
                return description.text
        return f"# Submit this with --dialect {description.dialect}\n{description.text}"

    @property
    def count(self) -> int | None:
        """How many jobs it makes, without a merge job. None if that depends on the catalogue."""
        return self._draft.description.count

    def check(self) -> list[str]:
        """The warnings. It raises BadInput for what only shows at submission, such as a missing input."""
        find_inputs(self._draft)
        return list(self._warnings)

    def __reduce__(self) -> tuple[object, ...]:
        """A description holds functions, so it is read again from its text."""
        base = self._base
        written = base and (base.description.text, base.description.dialect, base.name, base.folder)
        return _unpickled, (type(self), written, self._draft.folder, self._keywords)

    def __str__(self) -> str:
        return self.jdl

    def __repr__(self) -> str:
        description = self._draft.description
        name = description.label(None, "%j").name or description.attributes(0).get("Executable")
        size = "split by files" if self.count is None else plural(self.count, "job")
        return f"<Job {name!r}: {size}{' and a merge' if description.merge else ''}>"


def _unpickled(
    kind: type[Job],
    written: tuple[str, str, str, Path | None] | None,
    folder: Path | None,
    keywords: dict[str, object],
) -> Job:
    base = None
    if written:
        text, dialect, name, base_folder = written
        base = Draft(jdl.parse(text, name, dialect), name, base_folder)
    return kind.__new__(kind)._build(base, folder, keywords)


def submit_job(client: Client, job: object, request_id: str, hold: bool) -> JobHandle:
    if not isinstance(job, Job):
        raise BadInput(f"only a Job or a JDL file's path can be submitted, not a {type(job).__name__}")
    client._admit(job._draft.description.text, job._draft.description.dialect)
    session = client.session.heard_by(Forwarder(client.session.listener))
    (record,) = submit_drafts(session, [job._draft], request_id, hold, job._warnings)
    return JobHandle(client, record)


def _text(base: Draft | None, attributes: dict[str, object]) -> str:
    """The JDL of `base`, if there is one, with `attributes` in place of its own."""
    entries = parse_file(Source(base.name, base.description.text), Warnings()).entries if base else ()
    decided = {*(names.key(e.name) for e in entries), *(set(map(names.key, attributes)) - {"NbEvents"})}
    if attributes.get("NbEvents") and decided.isdisjoint(("NbEvents", "Splittable")):
        attributes["Splittable"] = True
    if not base:
        return write_jdl(attributes)
    dialect, replaced = base.description.dialect, set(map(_family, attributes))
    kept = [entry for entry in entries if _family(entry.name) not in replaced]
    beside: Mapping[str, object] = {e.name: text_of(e.value) or tree.show(e.value) for e in kept}
    if dialect == "glite":
        if "Parameters" in replaced:
            raise BadInput("parameters can't be replaced in a JDL that is read as gLite's")
        beside = {name: value for name, value in beside.items() if _family(name) != "Parameters"}
    added = write_jdl(attributes, beside)
    if dialect in _NO_ESCAPE and (found := _NO_ESCAPE[dialect].search(added)):
        raise BadInput(f"JDL in the dialect {dialect} has no way to keep {found[0]} from being filled")
    return tree.show_file(tree.Record(tuple(kept))) + added


def _family(name: str) -> str:
    """The attributes of all sequences go together."""
    known = names.lookup(name)
    return "Parameters" if known and known.name.startswith("Parameter") else names.key(name)


def _spell_out(function: object) -> None:
    """So that `help` and a notebook's completion show each keyword."""
    assert callable(function)
    signature = inspect.signature(function)
    kind = inspect.Parameter.KEYWORD_ONLY
    keywords = (inspect.Parameter(name, kind, default=None) for name in Keywords.__annotations__)
    parameters = [*list(signature.parameters.values())[:-1], *keywords]
    vars(function)["__signature__"] = signature.replace(parameters=parameters)


_spell_out(Job.__init__)
_spell_out(Job.replace)
