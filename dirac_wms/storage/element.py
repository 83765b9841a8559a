"""What every kind of storage element can do, and its settings."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

import msgspec

from dirac_wms.core.errors import BadInput, NotFound, Unavailable
from dirac_wms.wire.checksums import Checksums, Hasher
from dirac_wms.wire.staging import FileToken, Place

# The server's own store, which every site can reach.
SERVER = "server"
_WRITE_TRIES = 3
_CHUNK_BYTES = 1 << 20


class ElementSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    type: Literal["folder", "s3", "xrootd", "gridftp", "webdav"] = "folder"
    url: str  # /a/folder, s3://bucket/prefix, root://host//path, gsiftp://host/path or https://host/path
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

    # For webdav. With neither kind of CA, those of /etc/grid-security/certificates and the system's count.
    token_file: str = ""
    ca_file: str = ""
    ca_folder: str = ""
    certificate_file: str = ""  # with its key; shown only to ask for macaroons
    trust_macaroons: bool = False  # pass on XRootD's to pilots too, and not only dCache's

    def __repr__(self) -> str:
        # The other fields may hold keys.
        return f"ElementSettings(name={self.name!r}, type={self.type!r})"


class StorageElement(ABC):
    """Paths are relative, with no empty, `.` or `..` part. Every method blocks, and threads may share one.

    A file that surely isn't there raises NotFound. Any other trouble raises Unavailable, naming the element.
    A path of another form raises BadInput.
    """

    name: str
    own_checksum = ""  # the kind that `stated` may give
    registers_unread = False  # whether the catalogue takes its word for a file's checksum

    @abstractmethod
    def open(self, path: str) -> BinaryIO:
        """For reading, in bounded memory. Reads raise the same errors."""

    def write(self, path: str, source: Path, sha256: str = "") -> None:
        """Copies a local file, making folders as needed, and returns once it is safely stored and verified.

        It replaces a file that is there. A caller that knows the file's `sha256` saves a pass over it.
        """
        split_path(path)
        expected = self.measure(path, source, sha256)
        for _ in range(_WRITE_TRIES):
            self._write(path, source)
            if self.holds(path, expected):
                return
        raise trouble(self.name, "write", path, f"the copy had the wrong checksum {_WRITE_TRIES} times")

    @abstractmethod
    def _write(self, path: str, source: Path) -> None: ...

    def measure(self, path: str, source: Path, sha256: str = "") -> Checksums:
        """Those of a local file that `holds` needs, once the server has written it to `path`."""
        kinds = [kind for kind in (self.own_checksum, "" if sha256 else "sha256") if kind]
        try:
            found = Hasher(*kinds).read(_chunks(source.open("rb"))).checksums if kinds else Checksums()
            return {"size": source.stat().st_size, "sha256": sha256, **found}
        except OSError as error:
            raise trouble(self.name, "write", path, error.strerror) from error

    def holds(self, path: str, expected: Checksums) -> bool:
        """Whether the file is there with this content, whose SHA-256 must be given.

        It is read back unless the element's own checksum agrees. One that differs proves nothing: it may be
        stale, and S3's is no MD5 in an encrypted bucket.
        """
        try:
            if (stated := self.stated(path)) and stated.items() <= expected.items():
                return True
            return Hasher("sha256").read(_chunks(self.open(path))).text == expected["sha256"]
        except NotFound:
            return False

    def stated(self, path: str) -> Checksums:
        """The element's own checksum of a file, with its size if that comes too. Empty if it gives none."""
        return {}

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

    def file_token(self, path: str, write: bool) -> FileToken:
        """For a place of the way `token`. Empty if the element has none to give."""
        return {}


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")


def parse_adler32(text: str) -> str:
    """Some servers leave out leading zeros. Empty if it is no such checksum."""
    return text.strip().lower().zfill(8) if re.fullmatch(r"\s*[0-9A-Fa-f]{1,8}\s*", text) else ""


def without_query(path: str) -> str:
    """To XRootD a `?` starts options, however it is escaped, so such a file gets another name.

    A `%` is escaped only where two names would otherwise meet. Others are stored as they are.
    """
    return re.sub("%(?=3F|25)", "%25", path).replace("?", "%3F")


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
    return Unavailable(f"storage element {element} can't {action} {path!r}: {cause}", element=element)


def misconfigured(settings: ElementSettings, cause: str) -> BadInput:
    return BadInput(f"storage element {settings.name}: {cause}")
