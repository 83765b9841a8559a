"""Recognises tokens and private keys, and keeps them out of the public files that pilots fetch."""

import contextlib
import io
import lzma
import re
import tarfile
import zlib

from dirac_wms.core.errors import BadInput
from dirac_wms.core.limits import MB

TOKEN_PATTERN = r"wms(?:pilot)?_[0-9a-f]{48}|wms1\.[A-Za-z0-9_-]{40,}"
HIDDEN = "(hidden)"
# Our tokens and login strings, JWTs, private keys, and passwords in URLs, wherever they were pasted.
SECRET_TEXT = re.compile(
    r"wms(pilot|link|session)?_[0-9a-f]{16,}|wms1\.[\w-]{16,}|\beyJ[\w-]+\.[\w.-]+|-----BEGIN .*|(?<=://)[^/@\s:]*:[^\s]*(?=@)",
    re.DOTALL,
)
# Two searches that each begin with a literal are many times faster than one of both.
_SECRETS = {
    "a dirac-wms token": re.compile(TOKEN_PATTERN.encode()),
    "a private key": re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----\s+[A-Za-z0-9+/]{40}"),
}
_OVERLAP_BYTES = 1024


def refuse_secrets(data: bytes, holder: str = "it") -> None:
    for what, pattern in _SECRETS.items():
        if pattern.search(data):
            raise BadInput(f"{holder} holds {what}, and anyone can fetch a pilot's files")


def refuse_packed_secrets(data: bytes, name: str) -> None:
    """If it is a tar archive. To unpack one can take long, so this is for whoever sends it to the server."""
    with (
        contextlib.suppress(tarfile.TarError, lzma.LZMAError, zlib.error, EOFError, OSError),
        tarfile.open(fileobj=io.BytesIO(data)) as archive,
    ):
        for member in archive:
            file, tail = archive.extractfile(member) if member.isfile() else None, b""
            while file and (part := file.read(MB)):
                refuse_secrets(tail + part, f"{name} is refused: its file {member.name[:200]!r}")
                tail = part[-_OVERLAP_BYTES:]
