"""The built-in merge of one output name: text is joined, and anything else is packed in a tar.

A tar of ours begins with a comment that names what it holds. A later merge takes it apart again and
numbers its members anew, so that a tree of merges gives the same bytes as a single one.

Text that was joined may meet other content further up the tree. So the sizes of its pieces travel
with it, as its comment in the output archive, and it can be cut into them again.
"""

from __future__ import annotations

import codecs
import os
import shutil
import tarfile
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from dirac_wms.pilot.verdict import Verdict
from dirac_wms.wire.sandbox import DAMAGE, MAX_COMMENT_CHARACTERS

SUFFIX = ".tar"

_CHUNK_BYTES = 256 * 1024
_COMMENT = "dirac-wms merge of "
_TYPE_FLAG = slice(156, 157)
_HEAD_BYTES = 4 * tarfile.BLOCKSIZE


class Source(NamedTuple):
    path: str
    is_ours: bool  # an earlier merge's tar
    comment: str

    def sizes(self) -> list[int]:
        """Those of the subjobs' files that it was joined from, or else its own."""
        size, words = os.path.getsize(self.path), self.comment.split()
        pieces = list(map(int, words)) if all(map(str.isdecimal, words)) else []
        return pieces if pieces and sum(pieces) == size else [size]


def seams(sources: Iterable[Source]) -> str:
    """The comment for their joined text. It is empty for one piece, and for more than a header can list."""
    words, length = [], 0
    for size in (size for source in sources for size in source.sizes()):
        words.append(str(size))
        length += len(words[-1]) + 1
        if length > MAX_COMMENT_CHARACTERS:
            return ""
    return " ".join(words) if len(words) > 1 else ""


def is_text(path: str) -> bool:
    """Whether all of it is UTF-8 with no NUL."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        with open(path, "rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                if b"\0" in chunk:
                    return False
                decoder.decode(chunk)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True


def join(paths: Iterable[str], sink: IO[bytes]) -> None:
    for path in paths:
        with open(path, "rb") as file:
            shutil.copyfileobj(file, sink, _CHUNK_BYTES)


def original_name(path: str, name: str) -> str:
    """The output name that a file stands for: its own, unless it is a tar of ours."""
    if not name.endswith(SUFFIX):
        return name
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    original = name
    while head[_TYPE_FLAG] == tarfile.XGLTYPE and original.endswith(SUFFIX):
        original = original.removesuffix(SUFFIX)
        if head.startswith(_label(original)):
            return original
    return name


def pack(name: str, sources: Iterable[Source], sink: IO[bytes]) -> None:
    sink.write(_label(name))
    members = (member for source in sources for member in _members(source))
    for number, (file, size, mode) in enumerate(members):
        header = tarfile.TarInfo(f"{number:06}/{os.path.basename(name)}")
        header.size, header.mode = size, 0o755 if mode & 0o111 else 0o644
        sink.write(header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape"))
        for offset in range(0, size, _CHUNK_BYTES):
            sink.write(file.read(min(_CHUNK_BYTES, size - offset)))
        sink.write(bytes(-size % tarfile.BLOCKSIZE))
    sink.write(bytes(2 * tarfile.BLOCKSIZE))


def _label(name: str) -> bytes:
    comment = _COMMENT + os.path.basename(name).encode(errors="replace").decode()
    return tarfile.TarInfo.create_pax_global_header({"comment": comment})


def _members(source: Source) -> Iterator[tuple[IO[bytes], int, int]]:
    """Each one's content, size and mode."""
    with open(source.path, "rb") as file:
        if not source.is_ours:
            for size in source.sizes():
                yield file, size, os.fstat(file.fileno()).st_mode
            return
        try:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                for member in iter(archive.next, None):
                    if content := archive.extractfile(member):
                        yield content, member.size, member.mode
                    # tarfile remembers every header, which one pass has no use for.
                    vars(archive)["members"].clear()
        except DAMAGE as error:
            raise Verdict("failed", f"Can't merge a damaged tar file: {error}") from None
