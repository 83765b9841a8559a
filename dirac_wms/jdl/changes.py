"""The `NAME=VALUE` pairs of `modify`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from dirac_wms.core.errors import BadInput, JdlError
from dirac_wms.jdl import names
from dirac_wms.jdl.advice import ambiguous_ram
from dirac_wms.jdl.classads.expressions import Closure
from dirac_wms.jdl.fields import Field
from dirac_wms.jdl.placeholders import FIRST, Placeholders
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.parser import parse_value
from dirac_wms.jdl.syntax.source import Place, Source, brief


def _field(name: str, text: str) -> Field:
    known = names.lookup(name.strip())
    if not (known and known.changeable):
        allowed = ", ".join(attribute.name for attribute in names.ATTRIBUTES if attribute.changeable)
        raise BadInput(
            f"{brief(name)} can't be changed; only resources, placement and priority can: {allowed}"
        )
    source = Source("the new value", text)
    try:
        value = parse_value(source)
    except JdlError:
        # A shell has usually eaten the quotes of `Site="a, b"`.
        if any(char in text for char in '"{}[];'):
            raise
        value = tree.Text(source.text.strip())
    return Field(tree.Entry(known.name, value, Place(source, 0)), Placeholders())


@lru_cache(maxsize=256)
def compiled(changes: tuple[tuple[str, str], ...]) -> tuple[Field, ...]:
    return tuple(_field(name, text) for name, text in changes)


def check_changes(changes: Mapping[str, str]) -> dict[str, str]:
    """`changes` under canonical names. Raises BadInput for a wrong value or a name that can't be changed.

    An empty value takes the setting away.
    """
    fields = compiled(tuple(changes.items()))
    for name, field in zip(changes, fields, strict=True):
        if cause := ambiguous_ram(replace(field.entry, name=name.strip())):
            raise BadInput(cause)
        if field.templates:
            field.get(FIRST)
    Closure({field.name: field for field in fields}, FIRST, alien=False).require("Requirements")
    return {field.name: text for field, text in zip(fields, changes.values(), strict=True)}
