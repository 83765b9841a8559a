"""A job template's attributes. Each checks a value as it is set, and keeps its old one if that is wrong."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from typing import Any, Generic, NamedTuple, Self, TypeVar, overload

from dirac_wms.core.limits import NAME_CHARACTERS
from dirac_wms.drmaa import const, times
from dirac_wms.drmaa.errors import InvalidAttributeFormatException, InvalidAttributeValueException

T = TypeVar("T")

HOME, WORKING, INDEX = (
    each.decode() for each in (const.PLACEHOLDER_HD, const.PLACEHOLDER_WD, const.PLACEHOLDER_INCR)
)


class Version(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class Attribute(Generic[T]):
    """`name` is the C binding's. `convert` takes the Python name, for its messages, and a value."""

    def __init__(self, name: bytes, convert: Callable[[str, Any], T], default: T) -> None:
        self.name = name
        self.is_scalar = not isinstance(default, list | dict)
        self._convert = convert
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._key = name

    @overload
    def __get__(self, template: None, owner: type) -> Self: ...
    @overload
    def __get__(self, template: object, owner: type) -> T: ...
    def __get__(self, template: object, owner: type) -> Self | T:
        return self if template is None else copy(vars(template).get(self._key, self._default))

    def __set__(self, template: object, value: object) -> None:
        vars(template)[self._key] = self._convert(self._key, value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        raise InvalidAttributeValueException(f"{name} must be text, not {type(value).__name__}")
    decoded = os.fsdecode(value)
    if "\0" in decoded or decoded.encode(errors="replace").decode() != decoded:
        raise InvalidAttributeValueException(f"{name} holds a NUL, or bytes that aren't UTF-8")
    return decoded


def flag(name: str, value: object) -> bool:
    return bool(value)


def words(name: str, value: object) -> list[str]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise InvalidAttributeValueException(f"{name} must be a list, not {type(value).__name__}")
    return [_word(name, item) for item in value]


def variables(name: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise InvalidAttributeValueException(f"{name} must be a dict, not {type(value).__name__}")
    return {_word(name, key): _word(f"{name}[{key!r}]", item) for key, item in value.items()}


def _word(name: str, value: object) -> str:
    return text(name, value if isinstance(value, bytes | os.PathLike) else str(value))


def line(name: str, value: object) -> str:
    written = text(name, value)
    if any(character < " " or character == "\x7f" for character in written):
        raise InvalidAttributeValueException(f"{name} holds a line break or another control character")
    return written


def label(name: str, value: object) -> str:
    if len(written := line(name, value)) > NAME_CHARACTERS:
        raise InvalidAttributeValueException(f"{name} may have at most {NAME_CHARACTERS} characters")
    return written


def state(name: str, value: object) -> str:
    allowed = (const.SUBMISSION_STATE_ACTIVE, const.SUBMISSION_STATE_HOLD)
    if (written := text(name, value)) not in allowed:
        raise InvalidAttributeValueException(f"{name} must be {' or '.join(allowed)}, not {written[:100]!r}")
    return written


def folder(name: str, value: object) -> str:
    written = line(name, value)
    if WORKING in written or HOME in written.removeprefix(HOME):
        raise InvalidAttributeFormatException(f"{name} can have {HOME} only at its start, and no {WORKING}")
    return written


def stream(name: str, value: object) -> str:
    written = line(name, value)
    host, _, path = written.partition(":")
    if written and (not path or "/" in host):
        raise InvalidAttributeFormatException(
            f"{name} must have the form [HOST]:PATH, unlike {written[:100]!r}"
        )
    if HOME in path[1:] or WORKING in path[1:]:
        raise InvalidAttributeFormatException(f"{name} can have {HOME} or {WORKING} only at its path's start")
    return written


def streams(name: str, value: object) -> str:
    """PyPI's documentation has it as a flag, and the specification as letters."""
    written = "ieo" * value if isinstance(value, bool) else text(name, value)
    if written.strip("ieo"):
        raise InvalidAttributeValueException(f"{name} may hold only i, o and e, unlike {written[:100]!r}")
    return written


def timestamp(name: str, value: object) -> str:
    if written := text(name, value):
        times.moment(name, written, time.time())
    return written


def limit(name: str, value: object) -> int:
    return times.limit_seconds(name, text(name, value) if isinstance(value, bytes) else value)
