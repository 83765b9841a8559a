"""The values of OutputMetadata and InheritMetadata."""

import re
from collections.abc import Callable, Sequence

from dirac_wms.core import metadata
from dirac_wms.core.errors import BadInput
from dirac_wms.core.metadata import Value
from dirac_wms.jdl.placeholders import text_of
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.source import Invalid, brief

_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_REAL = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")


def pairs_of(node: tree.Node, fill: Callable[[str], str]) -> tuple[tuple[str, Value], ...]:
    """`fill` fills the placeholders of a text."""
    if node in (tree.Text(""), tree.List(())):
        return ()
    if not isinstance(node, tree.Record):
        raise Invalid(
            f'expected a record like [Run = 1003; Quality = "OK"], but found {brief(tree.show(node))}'
        )
    try:
        return tuple(metadata.checked((entry.name, _value(entry, fill)) for entry in node.entries).items())
    except BadInput as error:
        raise Invalid(error.message) from None


def _value(entry: tree.Entry, fill: Callable[[str], str]) -> Value:
    """What has no quotes is a number or a boolean if it spells one."""
    match entry.value:
        case tree.Text(text):
            return fill(text)
        case tree.Word() | tree.Name():
            text = fill(text_of(entry.value))
        case tree.Constant(text):
            pass
        case tree.Unary("-" | "+" as sign, tree.Constant(digits)) if digits[0].isdigit():
            text = sign + digits
        case other:
            raise Invalid(f"{entry.name} must be a number, a boolean or text, not {brief(tree.show(other))}")
    if _REAL.fullmatch(text):
        return int(text) if _INTEGER.fullmatch(text) else float(text)
    if text.lower() in ("undefined", "error"):
        raise Invalid(f"{entry.name} can't be {text}: leave the key out, or put the text in quotes")
    return text.lower() == "true" if text.lower() in ("true", "false") else text


def inherited_keys(items: Sequence[str]) -> bool | tuple[str, ...]:
    """True stands for whichever keys the inputs agree on."""
    if len(items) == 1 and items[0].lower() in ("true", "false"):
        return items[0].lower() == "true"
    keys = (part.strip() for item in items for part in item.split(","))
    try:
        return tuple(metadata.checked((key, True) for key in keys))
    except BadInput as error:
        raise Invalid(error.message) from None
