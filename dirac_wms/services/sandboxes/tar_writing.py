"""Writes a tar.gz file as a stream of chunks, remembering nothing of the entries that are behind."""

import tarfile
import zlib
from collections.abc import Generator, Iterable, Iterator
from typing import IO

from dirac_wms.wire.errors import ArchiveError

_CHUNK_BYTES = 256 * 1024
_GZIP_FRAMING = 31


def folder_entry(name: str, time: float = 0) -> bytes:
    return _header(name, tarfile.DIRTYPE, 0o755, 0, time)


def file_entry(
    name: str, size: int, content: IO[bytes], executable: bool = False, time: float = 0
) -> Iterator[bytes]:
    """Reads `size` bytes from where `content` stands."""
    yield _header(name, tarfile.REGTYPE, 0o755 if executable else 0o644, size, time)
    left = size
    while left:
        if not (chunk := content.read(min(left, _CHUNK_BYTES))):
            raise ArchiveError(f"{name} is shorter than it should be")
        left -= len(chunk)
        yield chunk
    yield bytes(-size % tarfile.BLOCKSIZE)


def compressed(entries: Iterable[bytes]) -> Generator[bytes, None, None]:
    compressor = zlib.compressobj(1, zlib.DEFLATED, _GZIP_FRAMING)
    yield from filter(None, map(compressor.compress, entries))
    yield compressor.compress(bytes(2 * tarfile.BLOCKSIZE)) + compressor.flush()


def _header(name: str, kind: bytes, mode: int, size: int, time: float) -> bytes:
    header = tarfile.TarInfo(name)
    header.type, header.mode, header.size, header.mtime = kind, mode, size, int(time)
    return header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
