"""Parametric jobs, by DIRAC's rule and by gLite's."""

import decimal
import math
import re
from collections.abc import Sequence
from fractions import Fraction

from dirac_wms.jdl import dialects, values
from dirac_wms.jdl.fields import Entries, wrong
from dirac_wms.jdl.placeholders import Placeholders, Slot, Value, constant
from dirac_wms.jdl.subjobs.expansion import INDEX, Expansion, checked_count, subjob_slots
from dirac_wms.jdl.subjobs.seeds import consecutive_seeds
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.source import Invalid, Warnings

_PARTS = ("parameters", "parameterstart", "parameterstep", "parameterfactor")
_MOST_DIGITS = 300
_VALUE = re.compile(r"(?<!%)%s")
_VALUE_OR_INDEX = re.compile(r"(?<!%)%[sn]")
_SEQUENCE_NAME = re.compile(r"\w*")


def sequences(entries: Entries) -> dict[str, Entries]:
    """The entries of each sequence, by its name in lower case. The unnamed one has ""."""
    found: dict[str, Entries] = {}
    for key, entry in entries.items():
        part, _, name = key.lower().partition(".")
        if part in _PARTS and not isinstance(entry.value, tree.Record) and entry.value != tree.Text(""):
            if not _SEQUENCE_NAME.fullmatch(name):
                raise wrong(entry, "a sequence's name may hold only letters, digits and '_'")
            found.setdefault(name, {})[part] = entry
    return found


def _number(entry: tree.Entry | None, default: int = 0) -> Fraction:
    if entry is None:
        return Fraction(default)
    try:
        return values.number(values.written_number(entry.value))
    except Invalid as cause:
        raise wrong(entry, cause) from None


def _whole(entry: tree.Entry | None, least: int, default: int = 0) -> int:
    value = _number(entry, default)
    if entry and (value.denominator != 1 or value < least):
        raise wrong(entry, f"expected a whole number from {least}, but found {tree.show(entry.value)}")
    return int(value)


def _candidates(entry: tree.Entry) -> Sequence[Value] | None:
    if not isinstance(entry.value, tree.List):
        return None
    try:
        return [
            tuple(map(values.written, values.flat(item)))
            if isinstance(item, tree.List)
            else values.written(item)
            for item in entry.value.items
        ]
    except Invalid as cause:
        raise wrong(entry, cause) from None


def _listed(items: Sequence[Value]) -> Slot:
    longest = max(len(item if isinstance(item, str) else ",".join(item)) for item in items)
    return Slot(lambda context: items[context[0]], distinct=len(set(items)) == len(items), longest=longest)


def _seeds(found: dict[str, Entries]) -> Slot:
    written = ((name, part, tree.show(entry.value)) for name in found for part, entry in found[name].items())
    return consecutive_seeds(sorted(written))


def glite(entries: Entries, warnings: Warnings) -> Expansion:
    found = sequences(entries)
    parts = found.get("", {})
    for name, others in found.items():
        for part, entry in others.items():
            if name or part == "parameterfactor":
                raise wrong(entry, "this is DIRAC's, but the file is read as gLite; try --dialect dirac")
    entry = parts["parameters"]
    items = _candidates(entry)
    start, step = _whole(parts.get("parameterstart"), 0), _whole(parts.get("parameterstep"), 1, 1)
    end = _whole(entry, 1) if items is None else len(items)
    count = checked_count(-((start - end) // step), entry)
    if items is None:
        slot = Slot(lambda context: str(start + context[0] * step), distinct=True)
    else:
        slot = _listed(items[start::step])
    # Where gLite's own placeholder is missing, all the jobs would be alike.
    say = warnings.add if any(dialects.mentions(entries, dialects.GLITE_PLACEHOLDER)) else warnings.refuse
    for user in dialects.mentions(entries, _VALUE_OR_INDEX):
        say(user.place, "%s and %n are left alone, since the file is read as gLite; try --dialect dirac")
    slots = {"_param_": slot, "%(index)s": INDEX, "%(seed)s": _seeds(found)}
    return Expansion("parametric", count, Placeholders(slots), cover=(slot,))


def dirac(entries: Entries, warnings: Warnings) -> Expansion:
    found = sequences(entries)
    lengths = [parts["parameters"] for parts in found.values() if "parameters" in parts]
    count = checked_count(_length(lengths[0]), lengths[0])
    for entry in lengths[1:]:
        if _length(entry) != count:
            cause = f"this has {_length(entry)} values and {lengths[0].name} has {count}"
            raise wrong(entry, f"{cause}, but all sequences must be equally long")
    slots: dict[str, Slot] = {}
    for name, parts in found.items():
        items = _candidates(parts["parameters"]) if "parameters" in parts else None
        slot = _progression(parts, count) if items is None else _listed(items)
        slots[f"%({name})s" if name else "%s"] = slot
        if items is not None:
            for part in parts.keys() - {"parameters"}:
                warnings.add(parts[part].place, f"{parts[part].name} has no effect on a list of values")
        if not name and count > 1 and (len(set(items)) == 1 if items else _stays(parts)):
            for user in dialects.mentions(entries, _VALUE):
                warnings.add(user.place, "%s is the same for every job; set ParameterStep, or use %n")
    if "%s" not in slots:
        for user in dialects.mentions(entries, _VALUE):
            warnings.add(user.place, "%s is left alone, since every sequence has a name")
    cover = tuple(slots[key] for key in sorted(slots))
    # A sequence that is called Seed or Index is the user's own.
    slots = subjob_slots(count, _seeds(found)) | slots
    return Expansion("parametric", count, Placeholders(slots), cover=cover)


def _length(entry: tree.Entry) -> int:
    return len(entry.value.items) if isinstance(entry.value, tree.List) else _whole(entry, 1)


def _terms(parts: Entries) -> tuple[Fraction, Fraction, Fraction]:
    start, factor = _number(parts.get("parameterstart"), 1), _number(parts.get("parameterfactor"), 1)
    return start, factor, _number(parts.get("parameterstep"))


def _stays(parts: Entries) -> bool:
    start, factor, step = _terms(parts)
    return start * factor + step == start


def _progression(parts: Entries, count: int) -> Slot:
    """Each value is the last times the factor plus the step. A closed form gives any one at once."""
    start, factor, step = _terms(parts)
    first = str(start) if start.denominator == 1 else repr(float(start))
    if _stays(parts):
        return constant(first)
    integers = all(term.denominator == 1 for term in (start, factor, step))
    if factor == 1 and integers:
        origin, stride = int(start), int(step)
        return Slot(lambda context: str(origin + context[0] * stride), distinct=True)
    if factor == 1:
        return Slot(lambda c: repr(float(start + c[0] * step)) if c[0] else first, distinct=True)
    # The distance from the fixed point is what the factor multiplies.
    fixed = step / (1 - factor)
    distance = start - fixed
    if abs(factor) > 1 and math.log10(abs(distance)) + (count - 1) * math.log10(abs(factor)) > _MOST_DIGITS:
        raise wrong(parts["parameterfactor"], f"the last value would have over {_MOST_DIGITS} digits")
    if integers:
        return Slot(lambda c: str(fixed + distance * int(factor) ** c[0]), distinct=abs(factor) > 1)

    def real(index: int) -> str:
        # An exact power would have millions of digits, and a binary one would print 0.1 * 3 badly.
        with decimal.localcontext(decimal.Context(prec=60)):
            base, gap, ratio = (
                decimal.Decimal(x.numerator) / x.denominator for x in (fixed, distance, factor)
            )
            return repr(float(base + gap * ratio**index))

    return Slot(lambda context: real(context[0]) if context[0] else first, distinct=abs(factor) > 1)
