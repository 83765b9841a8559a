"""A job template's attributes. As with PyPI's `drmaa`, most take any text, and submission checks it."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from typing import Any, Generic, NamedTuple, Self, TypeVar, overload

from dirac_wms.drmaa import const, times
from dirac_wms.drmaa.errors import InvalidAttributeFormatException, InvalidAttributeValueException

T = TypeVar("T")

HOME, WORKING, INDEX = (
    each.decode() for each in (const.PLACEHOLDER_HD, const.PLACEHOLDER_WD, const.PLACEHOLDER_INCR)
)
# Grid Engine fills this in the paths of streams.
JOB_ID = "$JOB_ID"


class Version(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class _Letters(list[str]):
    """What PyPI's `drmaa` makes of text that stands where a list should."""


class Attribute(Generic[T]):
    """`name` is the C binding's. `convert` and `check` take the Python name, for messages, and a value."""

    def __init__(
        self,
        name: bytes,
        convert: Callable[[str, Any], T],
        default: T,
        check: Callable[[str, T], object] = lambda name, value: None,
    ) -> None:
        self.name = name
        self.is_scalar = not isinstance(default, list | dict)
        self._convert = convert
        self._default = default
        self._check = check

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

    def check(self, template: object) -> None:
        self._check(self._key, vars(template).get(self._key, self._default))


def text(name: str, value: object) -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        raise InvalidAttributeValueException(f"{name} must be text, not {type(value).__name__}")
    return os.fsdecode(value)


def flag(name: str, value: object) -> bool:
    return bool(value)


def words(name: str, value: object) -> list[str]:
    if not isinstance(value, Iterable):
        raise InvalidAttributeValueException(f"{name} must be a list, not {type(value).__name__}")
    items = [_word(name, item) for item in value]
    return _Letters(items) if isinstance(value, str | bytes) and items[1:] else items


def variables(name: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise InvalidAttributeValueException(f"{name} must be a dict, not {type(value).__name__}")
    return {_word(name, key): _word(f"{name}[{key!r}]", item) for key, item in value.items()}


def _word(name: str, value: object) -> str:
    return text(name, value if isinstance(value, bytes | os.PathLike) else str(value))


def state(name: str, value: object) -> str:
    allowed = (const.SUBMISSION_STATE_ACTIVE, const.SUBMISSION_STATE_HOLD)
    if (written := text(name, value)) not in allowed:
        raise InvalidAttributeValueException(f"{name} must be {' or '.join(allowed)}, not {written[:100]!r}")
    return written


def streams(name: str, value: object) -> str:
    """PyPI's documentation has it as a flag, and the specification as letters."""
    written = "ieo" * value if isinstance(value, bool) else text(name, value)
    if written.strip("ieo"):
        raise InvalidAttributeValueException(f"{name} may hold only i, o and e, unlike {written[:100]!r}")
    return written


def timestamp(name: str, value: object) -> str:
    check_time(name, written := text(name, value))
    return written


def limit(name: str, value: object) -> int:
    return times.limit_seconds(name, text(name, value) if isinstance(value, bytes) else value)


def check_text(name: str, written: str) -> None:
    if "\0" in written or written.encode(errors="replace").decode() != written:
        raise InvalidAttributeValueException(f"{name} holds a NUL, or bytes that aren't UTF-8")


def check_words(name: str, written: list[str]) -> None:
    if isinstance(written, _Letters):
        raise InvalidAttributeValueException(f"{name} must be a list, or each letter would be an argument")
    check_text(name, "".join(written))


def check_variables(name: str, written: dict[str, str]) -> None:
    for key, value in written.items():
        check_text(f"{name}[{key!r}]", key + value)


def check_line(name: str, written: str) -> None:
    check_text(name, written)
    if any(character < " " or character == "\x7f" for character in written):
        raise InvalidAttributeValueException(f"{name} holds a line break or another control character")


def check_folder(name: str, written: str) -> None:
    check_line(name, written)
    if written.startswith(WORKING):
        raise InvalidAttributeFormatException(f"{name} can't begin with {WORKING}")


def check_stream(name: str, written: str) -> None:
    check_line(name, written)
    host, _, path = written.partition(":")
    if written and (not path or "/" in host):
        raise InvalidAttributeFormatException(
            f"{name} must have the form [HOST]:PATH, unlike {written[:100]!r}"
        )


def check_time(name: str, written: str) -> None:
    if written:
        times.moment(name, written, time.time())
