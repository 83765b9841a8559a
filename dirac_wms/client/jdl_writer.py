"""Writes Python values as JDL, so that text stays text and only `placeholder()` makes a placeholder."""

import datetime
import difflib
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from collections.abc import Set as AbstractSet

from dirac_wms.core.errors import BadInput
from dirac_wms.core.limits import JDL_NESTING
from dirac_wms.core.metadata import check_key
from dirac_wms.jdl import names
from dirac_wms.jdl.placeholders import OF_SPLITS, PLACEHOLDER
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.scanner import ATTRIBUTE
from dirac_wms.jdl.syntax.source import Invalid, Place, Source, brief, check_text
from dirac_wms.jdl.translation import COMMA_LISTS

# In the other dialects `_PARAM_` and `$1` are placeholders that nothing can escape.
DIALECT = "dirac"

# No text of a JDL holds a NUL, so none can be taken for a mark.
_MARK = re.compile("\0<(\\w*)>\0")
_BY_EVENTS = {"first_event": "%(FirstEvent)s", "events": "%(NbEvents)s"}
_BY_FILES = {"input_file": "#alienfilename#"}
_NOWHERE = Place(Source("", ""), 0)


def placeholder(name: str = "") -> str:
    """Text that each job replaces with its own value. It can stand alone or inside an f-string.

    `name` is a parameter's, none for an unnamed list of parameters, or one of `job_id`, `index`, `seed`,
    `first_event`, `events` and `input_file`.
    """
    if not re.fullmatch(r"\w{0,255}", name):
        raise BadInput(f"a placeholder's name may hold only letters, digits and '_', unlike {brief(name)}")
    return f"\0<{name}>\0"


def write_jdl(attributes: Mapping[str, object], beside: Mapping[str, object] | None = None) -> str:
    """JDL in DIALECT, from values under their JDL names. Those that are None are left out.

    A value is text, a path, a number, a boolean, a timedelta, a list or a mapping. A mapping is a record, or
    for Environment the variables. Arguments is a shell's command line as text, and exact words as a list.
    `beside` has the attributes of other JDL that this will be joined to, since they decide what is filled.
    """
    writer = _Writer({**(beside or {}), **attributes})
    return "".join(
        f"{entry.name if ATTRIBUTE.fullmatch(entry.name) else tree.show_name(entry.name)}"
        f" = {tree.show(entry.value)};\n"
        for entry in writer.entries(attributes, 0)
    )


class _Filling:
    """What the reader fills in some attribute. `marks` has the JDL of each placeholder, by its name."""

    def __init__(self, marks: Mapping[str, str], alien: bool = False) -> None:
        self._marks = marks
        self._alien = alien
        self._filled = {text.lower() for text in marks.values()}

    def text(self, text: str) -> str:
        first, *rest = _MARK.split(text)
        written = self._escaped(first)
        for name, after in zip(rest[::2], rest[1::2], strict=True):
            mark = self._mark(name)
            if written.endswith("%") and mark.startswith("%"):
                raise Invalid("JDL has no way to write a % just before a placeholder")
            written += mark + self._escaped(after)
        return written

    def _mark(self, name: str) -> str:
        if name.lower() in self._marks:
            return self._marks[name.lower()]
        near = difflib.get_close_matches(name.lower(), self._marks, n=1)
        known = ", ".join(f"placeholder({known!r})" if known else "placeholder()" for known in self._marks)
        hint = f"did you mean {near[0]!r}?" if near else f"here there is {known or 'none'}"
        raise Invalid(f"nothing fills placeholder({repr(name) if name else ''}); {hint}")

    def _escaped(self, text: str) -> str:
        check_text(text)
        return PLACEHOLDER.sub(self._escape, text) if self._marks else text

    def _escape(self, found: re.Match[str]) -> str:
        text = found[0]
        is_ours = text.endswith("%j") or OF_SPLITS.match("%" + text.lstrip("%"))
        if text.startswith("%") and (is_ours or "%n" in self._filled):
            return "%" + text
        if text.lower() in self._filled or (self._alien and text.startswith("#")):
            raise Invalid(f"JDL has no way to keep {brief(text)} from being filled here")
        return text


class _Writer:
    def __init__(self, attributes: Mapping[str, object]) -> None:
        given = {
            names.key(name).lower(): value
            for name, value in attributes.items()
            if value is not None and not (isinstance(value, str) and not value)
        }
        sequences = [key for key in given if (known := names.lookup(key)) and known.name[:9] == "Parameter"]
        parametric = any(key.partition(".")[0] == "parameters" for key in sequences)
        by_events = str(given.get("splittable")).lower() in ("true", "yes", "1")
        split = not given.keys().isdisjoint(("split", "filesperjob", "bytesperjob"))
        merged = {"job_id": "%j"} | (_BY_EVENTS if by_events else {})
        marks = merged | ({"index": "%n", "seed": "%(Seed)s"} if parametric or by_events or split else {})
        if split and not str(given.get("split")).lower().startswith("production"):
            marks |= _BY_FILES
        for name in (key.partition(".")[2] for key in sequences if parametric):
            marks[name] = f"%({name})s" if name else "%s"
        self._in_job = _Filling(marks, split)
        self._in_merge = _Filling(merged)

    def entries(self, attributes: Mapping[str, object], depth: int) -> list[tree.Entry]:
        entries = []
        for name, value in attributes.items():
            if not isinstance(name, str) or not name or not name.isprintable():
                raise BadInput(f"{name!r} can't be the name of an attribute")
            if value is None:
                continue
            try:
                if names.key(name) == "Environment" and isinstance(value, Mapping):
                    # Under DIRAC's name for it, the values would be decoded.
                    name, value = "Environment", [_variable(*variable) for variable in value.items()]
                elif names.key(name) == "OutputMetadata" and isinstance(value, Mapping):
                    entries.append(tree.Entry(name, self._metadata(value), _NOWHERE))
                    continue
                elif names.key(name) in COMMA_LISTS and isinstance(value, str | os.PathLike):
                    # A path is one name, where the reader would take a lone string for several.
                    value = [value] if re.search("[,;]", os.fsdecode(value)) else value
                entries.append(tree.Entry(name, self._node(value, self._filling(name), depth), _NOWHERE))
            except Invalid as cause:
                raise BadInput(f"{name}: {cause}") from None
        return entries

    def _metadata(self, metadata: Mapping[str, object]) -> tree.Record:
        """A placeholder that stands alone has no quotes, so that a number which fills it stays one."""
        entries = []
        for key, value in metadata.items():
            node = self._node(value, self._in_job, 1)
            if isinstance(node, tree.Text) and _MARK.fullmatch(str(value)) and node.value.startswith("%"):
                node = tree.Word(node.value)
            entries.append(tree.Entry(check_key(key), node, _NOWHERE))
        return tree.Record(tuple(entries))

    def _filling(self, name: str) -> _Filling:
        known = names.lookup(name)
        if not known or not known.whole_submission or known.name == "SplitArguments":
            return self._in_job
        if known.name.startswith("Merge"):
            return self._in_merge
        # A parameter's value is never looked into.
        return _Filling({} if known.name.startswith("Parameter") else {"job_id": "%j"})

    def _node(self, value: object, filling: _Filling, depth: int) -> tree.Node:
        if isinstance(value, str | os.PathLike):
            return tree.Text(filling.text(os.fsdecode(value)))
        if depth > JDL_NESTING:
            raise Invalid(f"this is nested more than {JDL_NESTING} deep")
        if isinstance(value, Mapping):
            return tree.Record(tuple(self.entries(value, depth + 1)))
        if isinstance(value, Iterable) and not isinstance(value, bytes | bytearray):
            # The same job must give the same text, or a request id would not find it again.
            items = sorted(value, key=str) if isinstance(value, AbstractSet) else value
            return tree.List(tuple(self._node(item, filling, depth + 1) for item in items))
        return tree.Word(_word(value))


def _variable(name: object, value: object) -> str:
    if not isinstance(name, str) or "=" in name:
        raise Invalid(f"{name!r} can't be the name of a variable")
    return f"{name}={os.fsdecode(value) if isinstance(value, str | os.PathLike) else _word(value)}"


def _word(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, datetime.timedelta):
        seconds = value.total_seconds()
        value = int(seconds) if seconds.is_integer() else seconds
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if not isinstance(value, numbers.Real):
        raise Invalid(f"a value of type {type(value).__name__} can't be written as JDL")
    if not math.isfinite(value):
        raise Invalid(f"{value} is not a number that JDL has")
    # NumPy's float32 prints as it was typed, and gains digits as a float.
    return repr(float(value if isinstance(value, numbers.Rational) else str(value)))
