"""A catalogue file's metadata: which keys and values it may have, and how people write them."""

import json
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal

from dirac_wms.core.errors import BadInput, TooLarge
from dirac_wms.core.limits import METADATA_KEY_CHARACTERS, METADATA_KEYS, NAME_CHARACTERS

Value = bool | int | float | str
Metadata = dict[str, Value]

_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# A query would read these as constants or operators.
_RESERVED = ("true", "false", "undefined", "error", "is", "isnt")
_INTEGERS = range(-(2**63), 2**63)
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_PLAIN_REAL = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?")


def check_key(key: object) -> str:
    if not isinstance(key, str) or not _KEY.fullmatch(key):
        problem = "must be letters, digits and `_`, and can't start with a digit"
    elif len(key) > METADATA_KEY_CHARACTERS:
        problem = f"is longer than {METADATA_KEY_CHARACTERS} characters"
    elif key.lower() in _RESERVED:
        problem = "is a word of the query language"
    else:
        return key
    raise BadInput(f"the metadata key {key!r:.80} {problem}")


def _check_value(key: str, value: object) -> Value:
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        if int(value) in _INTEGERS:
            return int(value)
        problem = "doesn't fit in 64 bits: give it as text"
    elif isinstance(value, numbers.Real):
        if math.isfinite(value):
            return float(value) + 0.0  # the databases don't keep the sign of a zero
        problem = "is not a finite number"
    elif not isinstance(value, str):
        problem = f"must be a number, a boolean or text, and not a {type(value).__name__}"
    elif len(value) > NAME_CHARACTERS:
        problem = f"is longer than {NAME_CHARACTERS} characters"
    elif not value.isprintable():
        problem = "has a control character, or another that can't be printed"
    else:
        return str(value)
    raise BadInput(f"the value of the metadata key {key} {problem}")


def checked(pairs: Mapping[str, object] | Iterable[tuple[str, object]] | None) -> Metadata:
    found: dict[str, tuple[str, Value]] = {}
    for key, value in pairs.items() if isinstance(pairs, Mapping) else pairs or ():
        if check_key(key).lower() in found:
            raise BadInput(f"the metadata key {key} is given twice, and letter case doesn't tell keys apart")
        found[key.lower()] = key, _check_value(key, value)
        require_few_keys(len(found), "this")
    return dict(found.values())


def require_few_keys(count: int, what: str) -> None:
    if count > METADATA_KEYS:
        raise TooLarge(f"a file may have at most {METADATA_KEYS} metadata keys, and {what} would have more")


def by_key(metadata: Mapping[str, Value]) -> Metadata:
    """With the keys in lower case."""
    return {key.lower(): value for key, value in metadata.items()}


def updated(old: Mapping[str, Value], new: Mapping[str, Value]) -> Metadata:
    gone = by_key(new)
    return {key: value for key, value in old.items() if key.lower() not in gone} | dict(new)


def is_same(first: Value | None, second: Value | None) -> bool:
    """As `=?=` has it: 1, 1.0 and true all differ."""
    return type(first) is type(second) and first == second


def common(first: Mapping[str, Value], second: Mapping[str, Value]) -> Metadata:
    """The keys on which both agree."""
    other = by_key(second)
    return {key: value for key, value in first.items() if is_same(value, other.get(key.lower()))}


def read_value(text: str) -> Value:
    """A number only if nothing is lost by that, so `007` and `1.10` stay text. Double quotes force text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if _PLAIN_INTEGER.fullmatch(text) and int(text) in _INTEGERS:
        return int(text)
    if _PLAIN_REAL.fullmatch(text) and not text.lstrip("-").isdigit():
        shortest = repr(float(text) + 0.0)
        if text in (shortest, format(Decimal(shortest), "f")):
            return float(text)
    if len(text) > 1 and text[0] == text[-1] == '"':
        return re.sub(r'\\(["\\])', r"\1", text[1:-1])
    return text


def show_value(value: Value) -> str:
    """As a query has it. `read_value` gives the value back."""
    return json.dumps(value, ensure_ascii=False)
