"""Reduces a call's arguments or result to a short description that holds no secret."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

import msgspec

HIDDEN = "(hidden)"
_CHARACTERS = 4096
_ITEMS = 100
_VALUES = 500  # a text counts as one more for every 100 characters
_DEPTH = 6
_SECRET_NAME = re.compile(
    r"secret|passw|credential(?!sites$)|proxy|(token|login|key|data|content|environment)s?$", re.IGNORECASE
)
# Our tokens and login strings, JWTs, private keys, and passwords in URLs, wherever they were pasted.
_SECRET_TEXT = re.compile(
    r"wms(pilot|link|session)?_[0-9a-f]{16,}|wms1\.[\w-]{16,}|\beyJ[\w-]+\.[\w.-]+|-----BEGIN .*|(?<=://)[^/@\s:]*:[^\s]*(?=@)",
    re.DOTALL,
)


def scrub(text: str) -> str:
    # The margin lets a secret that straddles the cut be recognised.
    cleaned = _SECRET_TEXT.sub(HIDDEN, text[: 2 * _CHARACTERS]).encode(errors="replace").decode()
    return cleaned if len(text) <= _CHARACTERS else f"{cleaned[:_CHARACTERS]}... ({len(text)} characters)"


def redact(value: object) -> Any:
    """Plain JSON values, of bounded size however large `value` is."""
    return _Walk().reduce(value, 0)


class _Walk:
    def __init__(self) -> None:
        self._room = _VALUES

    def reduce(self, value: object, depth: int) -> Any:
        self._room -= 1
        if value is None or isinstance(value, bool | int | float):
            return value
        if isinstance(value, bytes | bytearray):
            return f"({len(value)} bytes)"
        if self._room < 0 or depth > _DEPTH:
            return "..."
        if isinstance(value, str):
            self._room -= min(len(value), _CHARACTERS) // 100
            return scrub(value)
        if isinstance(value, msgspec.Struct):
            names = zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
            value = dict(names)
        if isinstance(value, Mapping):
            return self._mapping(value, depth + 1)
        if isinstance(value, list | tuple | set | frozenset):
            items = [self.reduce(item, depth + 1) for item in islice(value, _ITEMS)]
            return items + [f"... {len(value) - _ITEMS} more"] * (len(value) > _ITEMS)
        return f"({type(value).__name__})"

    def _mapping(self, value: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        reduced = {}
        for key, item in islice(value.items(), _ITEMS):
            name = scrub(str(key))[:255]
            is_secret = _SECRET_NAME.search(name) and not isinstance(item, bool | int | float | bytes)
            reduced[name] = HIDDEN if is_secret else self.reduce(item, depth)
        if len(value) > _ITEMS:
            reduced["..."] = f"{len(value) - _ITEMS} more"
        return reduced
