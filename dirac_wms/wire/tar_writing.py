"""Writes a tar.gz file as a stream of chunks, which `tarfile` can't. Equal entries give equal bytes."""

import tarfile
import zlib
from collections.abc import Generator, Iterable, Iterator
from typing import IO

from dirac_wms.wire.errors import ArchiveError

_CHUNK_BYTES = 256 * 1024
_GZIP_FRAMING = 31


def folder_entry(name: str, time: float = 0) -> bytes:
    header = file_header(name, 0, True, time)
    header.type = tarfile.DIRTYPE
    return encoded(header)


def file_entry(
    name: str, size: int, content: IO[bytes], executable: bool = False, time: float = 0
) -> Iterator[bytes]:
    """Reads `size` bytes from where `content` stands."""
    yield encoded(file_header(name, size, executable, time))
    yield from read_exactly(content, size, f"{name} is shorter than it should be")
    yield bytes(-size % tarfile.BLOCKSIZE)


def compressed(entries: Iterable[bytes]) -> Generator[bytes, None, None]:
    compressor = zlib.compressobj(1, zlib.DEFLATED, _GZIP_FRAMING)
    yield from filter(None, map(compressor.compress, entries))
    yield compressor.compress(bytes(2 * tarfile.BLOCKSIZE)) + compressor.flush()


def file_header(name: str, size: int, executable: bool, time: float = 0) -> tarfile.TarInfo:
    header = tarfile.TarInfo(name)
    header.mode, header.size, header.mtime = 0o755 if executable else 0o644, size, int(time)
    return header


def encoded(header: tarfile.TarInfo) -> bytes:
    return header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def read_exactly(content: IO[bytes], size: int, error_if_short: str) -> Iterator[bytes]:
    while size:
        if not (chunk := content.read(min(size, _CHUNK_BYTES))):
            raise ArchiveError(error_if_short)
        size -= len(chunk)
        yield chunk
