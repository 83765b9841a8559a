"""What every kind of storage element can do, and its settings."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from dirac_wms.wire.staging import Place

# The server's own store, which every site can reach.
SERVER = "server"


class ElementSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    type: Literal["folder", "s3", "xrootd", "gridftp"] = "folder"
    url: str  # /a/folder, s3://bucket/prefix, root://host//path or gsiftp://host/path
    sites: tuple[str, ...] = ()  # those that it is close to, besides the CEs that say so themselves


class StorageElement(ABC):
    """Paths are relative, with no empty, `.` or `..` part. Every method blocks, and threads may share one.

    A file that surely isn't there raises NotFound. Any other trouble raises Unavailable, naming the element.
    """

    name: str

    @abstractmethod
    def open(self, path: str) -> BinaryIO:
        """For reading, in bounded memory. Reads raise the same errors."""

    @abstractmethod
    def write(self, path: str, source: Path) -> None:
        """Copies a local file, making folders as needed, and returns once it is safely stored."""

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def delete(self, path: str) -> None:
        """A file that isn't there is no error."""

    @abstractmethod
    def place(self, path: str, write: bool) -> Place:
        """How a pilot reaches this file. It contacts nobody."""
