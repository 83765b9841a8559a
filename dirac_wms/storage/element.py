"""What every kind of storage element can do, and its settings."""

import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

import msgspec

from dirac_wms.core.errors import BadInput, NotFound, Unavailable
from dirac_wms.wire.staging import Place

# The server's own store, which every site can reach.
SERVER = "server"


class ElementSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    type: Literal["folder", "s3", "xrootd", "gridftp"] = "folder"
    url: str  # /a/folder, s3://bucket/prefix, root://host//path or gsiftp://host/path
    sites: tuple[str, ...] = ()  # those that it is close to, besides the CEs that say so themselves
    # How long a remote element may stay silent. A transfer that moves may take any time.
    timeout_seconds: Annotated[int, msgspec.Meta(ge=1, le=3600)] = 60

    # For s3. Whatever is empty comes from the usual AWS_ variables and files.
    endpoint: str = ""
    region: str = ""
    access_key: str = ""
    secret_key: str = ""
    credentials_file: str = ""  # in the format of ~/.aws/credentials
    profile: str = ""

    # For xrootd and gridftp: variables for the server's client, such as X509_USER_PROXY.
    environment: dict[str, str] = {}

    def __repr__(self) -> str:
        # The other fields may hold keys.
        return f"ElementSettings(name={self.name!r}, type={self.type!r})"


class StorageElement(ABC):
    """Paths are relative, with no empty, `.` or `..` part. Every method blocks, and threads may share one.

    A file that surely isn't there raises NotFound. Any other trouble raises Unavailable, naming the element.
    A path of another form raises BadInput.
    """

    name: str

    @abstractmethod
    def open(self, path: str) -> BinaryIO:
        """For reading, in bounded memory. Reads raise the same errors."""

    @abstractmethod
    def write(self, path: str, source: Path) -> None:
        """Copies a local file, making folders as needed, and returns once it is safely stored.

        It replaces a file that is there.
        """

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def delete(self, path: str) -> None:
        """A file that isn't there is no error."""

    @abstractmethod
    def place(self, path: str, write: bool) -> Place:
        """How a pilot reaches this file. It contacts nobody."""

    def origin(self) -> str:
        """`scheme://host[:port]` of pilots' own HTTP transfers, if they make any. It contacts nobody."""
        return ""


def split_path(path: str) -> list[str]:
    """The parts of a path that stays below an element's root."""
    parts = path.split("/")
    # Control characters would end a command of a line-based protocol, and surrogates have no UTF-8.
    if {"", ".", ".."} & set(parts) or re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", path):
        raise BadInput(
            f"{path[:200]!r} can't be a path on a storage element: it must be relative, "
            "with no control character and no empty, `.` or `..` part"
        )
    return parts


def absent(element: str, path: str) -> NotFound:
    return NotFound(f"storage element {element} has no file {path!r}")


def trouble(element: str, action: str, path: str, cause: object) -> Unavailable:
    return Unavailable(f"storage element {element} can't {action} {path!r}: {cause}")


def misconfigured(settings: ElementSettings, cause: str) -> BadInput:
    return BadInput(f"storage element {settings.name}: {cause}")
