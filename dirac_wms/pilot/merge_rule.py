"""The built-in merge of one output name: text is joined, and anything else is packed in a tar.

A tar of ours begins with a comment that names what it holds. A later merge takes it apart again and
numbers its members anew, so that a tree of merges gives the same bytes as a single one.
"""

from __future__ import annotations

import codecs
import os
import shutil
import tarfile
from collections.abc import Iterable, Iterator
from typing import IO

SUFFIX = ".tar"

_CHUNK_BYTES = 256 * 1024
_COMMENT = "dirac-wms merge of "
_TYPE_FLAG = slice(156, 157)
_HEAD_BYTES = 4 * tarfile.BLOCKSIZE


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


def pack(name: str, sources: Iterable[tuple[str, bool]], sink: IO[bytes]) -> None:
    """Each source is a path, and whether that is a tar of ours."""
    sink.write(_label(name))
    members = (member for path, is_ours in sources for member in _members(path, is_ours))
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


def _members(path: str, is_ours: bool) -> Iterator[tuple[IO[bytes], int, int]]:
    """Each one's content, size and mode."""
    with open(path, "rb") as file:
        if not is_ours:
            status = os.fstat(file.fileno())
            yield file, status.st_size, status.st_mode
            return
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in iter(archive.next, None):
                if content := archive.extractfile(member):
                    yield content, member.size, member.mode
                # tarfile remembers every header, which one pass has no use for.
                vars(archive)["members"].clear()
