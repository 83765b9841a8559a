"""The checksums of a file's content, and the one text by which the catalogue knows that content.

The text is the SHA-256 in hexadecimal, and is stored and sent in fields called `sha256`. For a file that was
registered unread it is `adler32-HEX-SIZE` instead, which no reader that knows only SHA-256 can accept.
"""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

_ADLER32 = "adler32-"


class Checksums(TypedDict, total=False):
    """In lower-case hexadecimal, with leading zeros."""

    size: int
    sha256: str
    adler32: str
    md5: str  # S3's. Of an upload in parts, it is the MD5 of theirs, a hyphen and their number.


class _Shown(TypedDict):
    SHA256: str


class Shown(_Shown, total=False):
    """The fields of a record for users. An unknown SHA256 is empty, and only then is there an Adler32."""

    Adler32: str


class Hasher:
    """`kinds` are keys of Checksums."""

    def __init__(self, *kinds: str) -> None:
        self.size = 0
        self._adler32 = zlib.adler32(b"") if "adler32" in kinds else None
        self._hashes = {kind: hashlib.new(kind, usedforsecurity=False) for kind in kinds if kind != "adler32"}

    @classmethod
    def like(cls, text: str) -> Hasher:
        """One whose `text` can be compared with this one."""
        return cls("adler32" if is_adler32(text) else "sha256")

    def update(self, data: bytes) -> None:
        self.size += len(data)
        if self._adler32 is not None:
            self._adler32 = zlib.adler32(data, self._adler32)
        for each in self._hashes.values():
            each.update(data)

    def read(self, chunks: Iterable[bytes]) -> Hasher:
        for chunk in chunks:
            self.update(chunk)
        return self

    @property
    def checksums(self) -> Checksums:
        found: Any = {"size": self.size, **{kind: each.hexdigest() for kind, each in self._hashes.items()}}
        if self._adler32 is not None:
            found["adler32"] = f"{self._adler32:08x}"
        checksums: Checksums = found
        return checksums

    @property
    def text(self) -> str:
        return text_of(self.checksums)


def is_adler32(text: str) -> bool:
    return text.startswith(_ADLER32)


def text_of(checksums: Checksums, like: str = "") -> str:
    """By SHA-256, unless that is unknown or the text `like` is by Adler-32."""
    if "sha256" in checksums and not is_adler32(like):
        return checksums["sha256"]
    return f"{_ADLER32}{checksums['adler32']}-{checksums['size']}"


def shown(text: str) -> Shown:
    return {"SHA256": "", "Adler32": text.split("-")[1]} if is_adler32(text) else {"SHA256": text}


def text_of_record(record: Mapping[str, Any]) -> str:
    """From the fields that `shown` gives, and Size."""
    return str(record["SHA256"]) or text_of({"adler32": record.get("Adler32", ""), "size": record["Size"]})
