"""Sandbox archives: gzipped tar files that hold regular files and folders, and nothing else.

A symbolic link is packed as what it points to, since its target may not exist on the other machine.
Sockets, pipes, devices and broken links have no content: inside a folder they are left out, and naming
one is an error. A file keeps whether it is executable, and may keep its time and whether it is private.
"""

from __future__ import annotations

import contextlib
import errno
import gzip
import hashlib
import io
import os
import re
import stat
import tarfile
import time
import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, Optional, cast

from dirac_wms.wire.errors import ArchiveError, ArchiveTooLarge
from dirac_wms.wire.globs import Walk, leads_back
from dirac_wms.wire.tar_writing import compressed, encoded, file_header, folder_entry, read_exactly

MAX_MEMBERS = 200_000
MAX_DEPTH = 100
UNLIMITED = 1 << 62

# Given a member's name and header, the name to unpack it under, or None to skip it.
Chooser = Callable[[str, tarfile.TarInfo], Optional[str]]

# tarfile has no error of its own for a header that is cut short or holds nonsense, and raises what follows.
DAMAGE = (
    *(tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError),
    *(ValueError, LookupError, ArithmeticError, RecursionError),
)

_CHUNK_BYTES = 256 * 1024
_HEADER_BYTES = 128 * 1024
_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY
_COMPARE_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_BAD_PLACE = (errno.ELOOP, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG)


class Entry(NamedTuple):
    name: str  # relative, with no `..`
    header: tarfile.TarInfo
    content: IO[bytes]


class _Member(NamedTuple):
    path: str
    is_folder: bool


def pack(
    entries: Iterable[tuple[Path, str]],
    sink: IO[bytes],
    limit_bytes: int,
    leave_out: Container[str] = (),
    check: Callable[[], object] = lambda: None,
    *,
    metadata: bool = False,
    skip_loops: bool = False,
    on_content: Callable[[bytes], object] = lambda _: None,
) -> tuple[str, int]:
    """Writes each path under its name in the archive, and returns the archive's SHA-256 and size.

    Equal content gives equal bytes, unless `metadata` asks for times and private modes too. `on_content`
    hears the tar stream as it would be without them. The limit holds for the content, which is measured
    before any is read, and for the archive. `leave_out` holds names in the archive. A link to a folder
    that holds it is an error, or with `skip_loops` is left out.

    A fault of an entry is an ArchiveError; an OSError comes from `sink`. `check` is called often, and may
    raise to end the work.
    """
    listing = _Listing(entries, limit_bytes, leave_out, check, skip_loops)
    stream = _TarStream(limit_bytes, metadata, on_content)
    digest = hashlib.sha256()
    size = 0
    for chunk in compressed(stream.chunks(listing.members)):
        check()
        size += len(chunk)
        if size > limit_bytes:
            raise _too_large(limit_bytes)
        digest.update(chunk)
        sink.write(chunk)
    return digest.hexdigest(), size


def measure(
    entries: Iterable[tuple[Path, str]],
    limit_bytes: int,
    leave_out: Container[str] = (),
    check: Callable[[], object] = lambda: None,
    *,
    skip_loops: bool = False,
) -> int:
    """The size of the content that `pack` would read. It raises what `pack` would before reading."""
    return _Listing(entries, limit_bytes, leave_out, check, skip_loops).size


def unpack(
    file: IO[bytes],
    folder: Path,
    limit_bytes: int,
    choose: Chooser = lambda name, _: name,
    check: Callable[[], object] = lambda: None,
    *,
    replace: bool = True,
) -> None:
    """Reads an archive from where `file` stands into `folder`, making that and replacing files in it.

    Without `replace`, a file that is there must have the same content. Files that were packed without
    their times all get one. It follows no link below `folder`, so it never writes outside.

    A fault of the archive is an ArchiveError, after which a part may have been unpacked; an OSError comes
    from the disk. `check` is called often, and may raise to end the work.
    """
    os.makedirs(folder, exist_ok=True)
    root, now_ns = os.open(folder, _FOLDER_FLAGS), time.time_ns()
    try:
        with reading(file, limit_bytes, check) as entries:
            for written, member, content in entries:
                name = choose(written, member)
                if name is not None:
                    _extract(member, content, name_parts(name), root, _time_ns(member) or now_ns, replace)
    finally:
        os.close(root)


@contextlib.contextmanager
def reading(
    file: IO[bytes], limit_bytes: int, check: Callable[[], object] = lambda: None
) -> Iterator[Iterator[Entry]]:
    """An archive's files and folders in turn, in bounded memory. A fault of it is an ArchiveError."""
    try:
        yield _entries(_Inflater(file, check), limit_bytes)
    except DAMAGE as error:
        raise ArchiveError(f"the archive is damaged, or is not a tar.gz file: {error}") from None


def _entries(stream: _Inflater, limit_bytes: int) -> Iterator[Entry]:
    with tarfile.open(fileobj=cast("IO[bytes]", stream), mode="r|", encoding="utf-8") as archive:
        total = 0
        for count, member in enumerate(iter(archive.next, None), 1):
            if member.size < 0 or member.issparse() or not (member.isreg() or member.isdir()):
                raise ArchiveError(f"{member.name[:200]!r} in the archive is neither a file nor a folder")
            total += member.size
            if total > limit_bytes:
                raise _too_large(limit_bytes)
            if count > MAX_MEMBERS:
                raise _too_many()
            stream.allowance = member.size + _HEADER_BYTES
            content = archive.extractfile(member) or io.BytesIO()
            yield Entry("/".join(name_parts(member.name)), member, content)
            # What was left unread is passed now, while the allowance covers it.
            while content.read(_CHUNK_BYTES):
                pass
            stream.allowance = _HEADER_BYTES
            # tarfile remembers every header, which a stream has no use for.
            vars(archive)["members"].clear()
    # The checksum is at the very end.
    while stream.read(tarfile.RECORDSIZE):
        pass


def size_in_words(size: int) -> str:
    for unit, name in ((1 << 30, "GB"), (1 << 20, "MB"), (1 << 10, "kB")):
        if size >= unit:
            return f"{size / unit:.4g} {name}"
    return f"{size} bytes"


def _too_large(limit_bytes: int) -> ArchiveTooLarge:
    return ArchiveTooLarge(f"the sandbox is larger than the limit of {size_in_words(limit_bytes)}")


def _too_many() -> ArchiveTooLarge:
    return ArchiveTooLarge(f"the sandbox has more than {MAX_MEMBERS:,} files and folders")


def name_parts(name: str) -> list[str]:
    """The steps of a relative name. One that could lead outside its folder is an ArchiveError."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts or "\0" in name:
        raise ArchiveError(f"the name {name[:200]!r} leads outside the sandbox")
    if len(parts) > MAX_DEPTH:
        raise ArchiveError(f"{name[:200]!r} is nested more than {MAX_DEPTH} folders deep")
    return parts


class _Listing:
    """Everything that an archive will hold, by name, found without opening a file."""

    def __init__(
        self,
        entries: Iterable[tuple[Path, str]],
        limit_bytes: int,
        leave_out: Container[str],
        check: Callable[[], object],
        skip_loops: bool,
    ) -> None:
        self.members: dict[str, _Member] = {}
        self.size = 0
        self._limit_bytes = limit_bytes
        self._leave_out = leave_out
        self._walk = Walk(check)
        self._skip_loops = skip_loops
        check()
        for path, name in entries:
            self._walk.spend(1)
            self._add(os.fspath(path), "/".join(name_parts(name)), ())

    def _add(self, path: str, name: str, ancestors: tuple[tuple[int, int], ...]) -> None:
        if name in self._leave_out or (name in self.members and self.members[name].path == path):
            return
        try:
            status = os.stat(path)
            if stat.S_ISDIR(status.st_mode):
                self._add_folder(path, name, (*ancestors, (status.st_dev, status.st_ino)))
                return
            if stat.S_ISREG(status.st_mode) and not os.access(path, os.R_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        except OSError as error:
            if ancestors and error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP) and _is_broken(path):
                return
            raise ArchiveError(f"can't read {path}: {error.strerror}") from None
        if stat.S_ISREG(status.st_mode):
            self._record(name, _Member(path, False), status.st_size)
        elif not ancestors:
            raise ArchiveError(f"{path} is neither a file nor a folder")

    def _add_folder(self, path: str, name: str, lineage: tuple[tuple[int, int], ...]) -> None:
        if lineage[-1] in lineage[:-1] or (lineage[1:] and os.path.islink(path) and leads_back(path)):
            if self._skip_loops:
                return
            raise ArchiveError(f"{path} is a link to a folder that holds it")
        if name:
            self._record(name, _Member(path, True), 0)
        for child in [entry.name for entry in self._walk.entries(path)]:
            self._add(f"{path}/{child}", f"{name}/{child}" if name else child, lineage)

    def _record(self, name: str, member: _Member, size: int) -> None:
        if not name_parts(name):
            raise ArchiveError(f"{member.path} needs a name in the sandbox")
        first = self.members.setdefault(name, member)
        if first is member:
            self.size += size
        elif not (first.is_folder and member.is_folder) and not os.path.samefile(first.path, member.path):
            raise ArchiveError(f"{first.path} and {member.path} would both be {name} in the sandbox")
        if self.size > self._limit_bytes:
            raise _too_large(self._limit_bytes)
        if len(self.members) > MAX_MEMBERS:
            raise _too_many()


def _is_broken(path: str) -> bool:
    """Whether it leads nowhere, and not just past the number of links that the kernel follows in one path."""
    folder, name = os.path.split(path)
    return not os.path.exists(os.path.join(os.path.realpath(folder), name))


class _TarStream:
    def __init__(self, limit_bytes: int, metadata: bool, on_content: Callable[[bytes], object]) -> None:
        self._limit_bytes = self._room_bytes = limit_bytes
        self._metadata = metadata
        self._on_content = on_content

    def chunks(self, members: dict[str, _Member]) -> Iterator[bytes]:
        for name, member in sorted(members.items()):
            if member.is_folder:
                yield self._heard(folder_entry(name))
                continue
            try:
                with open(member.path, "rb", buffering=0) as file:
                    yield from self._file(name, file)
            except OSError as error:
                raise ArchiveError(f"can't read {member.path}: {error.strerror}") from None

    def _file(self, name: str, file: io.FileIO) -> Iterator[bytes]:
        """It is taken as it is now, which may not be as it was listed."""
        before = os.fstat(file.fileno())
        header = file_header(name, before.st_size, bool(before.st_mode & 0o111))
        self._room_bytes -= header.size
        if self._room_bytes < 0:
            raise _too_large(self._limit_bytes)
        plain = self._heard(encoded(header))
        yield encoded(_with_metadata(header, before)) if self._metadata else plain
        changed = f"{file.name} changed while it was being packed"
        yield from map(self._heard, read_exactly(file, header.size, changed))
        if file.read(1) or os.fstat(file.fileno()).st_mtime_ns != before.st_mtime_ns:
            raise ArchiveError(changed)
        yield bytes(-header.size % tarfile.BLOCKSIZE)

    def _heard(self, chunk: bytes) -> bytes:
        self._on_content(chunk)
        return chunk


def _with_metadata(header: tarfile.TarInfo, status: os.stat_result) -> tarfile.TarInfo:
    seconds, fraction = divmod(max(1, status.st_mtime_ns), 10**9)
    header.pax_headers = {"mtime": f"{seconds}.{fraction:09}"}
    # A machine that makes every file private says nothing about this one.
    if not status.st_mode & 0o077 and _umask() & 0o044 != 0o044:
        header.mode &= 0o700
    return header


def _umask() -> int:
    """`os.umask` would change it for a moment, under the feet of other threads."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_bytes().partition(b"Umask:")[2].split()[0], 8)
    return 0o022


def _time_ns(header: tarfile.TarInfo) -> int:
    """0 if it has none, or none that a file can have."""
    # tarfile's own float has too few digits.
    found = re.fullmatch(r"([0-9]{1,10})(?:\.([0-9]*))?", header.pax_headers.get("mtime", str(header.mtime)))
    return int(found[1] + (found[2] or "")[:9].ljust(9, "0")) if found else 0


class _Inflater:
    """Decompresses no more than its allowance, since tarfile holds a header of any size in memory."""

    def __init__(self, file: IO[bytes], check: Callable[[], object]) -> None:
        self._check = check
        self._gzip = gzip.GzipFile(fileobj=file, mode="rb")
        self.allowance = _HEADER_BYTES

    def read(self, size: int) -> bytes:
        self._check()
        data = self._gzip.read(size)
        self.allowance -= len(data)
        if self.allowance < 0:
            raise ArchiveTooLarge("the archive has an oversized header, or data after its end")
        return data


def _extract(
    member: tarfile.TarInfo, content: IO[bytes], parts: list[str], root: int, time_ns: int, replace: bool
) -> None:
    try:
        with _folder_at(root, parts if member.isdir() else parts[:-1]) as parent:
            if member.isdir():
                return
            if not parts:
                raise ArchiveError("the archive holds a file with no name")
            with contextlib.suppress(FileNotFoundError):
                if not replace:
                    _require_same(os.open(parts[-1], _COMPARE_FLAGS, dir_fd=parent), content, "/".join(parts))
                    return
                # Writing into what is there could follow a link, hard or symbolic.
                os.unlink(parts[-1], dir_fd=parent)
            mode = 0o777 if member.mode & 0o111 else 0o666
            mode &= 0o777 if member.mode & 0o077 else 0o700
            descriptor = os.open(parts[-1], os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=parent)
    except OSError as error:
        if error.errno not in _BAD_PLACE:
            raise
        cause = (
            "its name is too long" if error.errno == errno.ENAMETOOLONG else "something else is in its way"
        )
        raise ArchiveError(f"can't unpack {member.name[:200]!r}: {cause}") from None
    with open(descriptor, "wb") as target:
        while chunk := content.read(_CHUNK_BYTES):
            target.write(chunk)
        target.flush()
        # Some network file systems refuse this, and the content matters more.
        with contextlib.suppress(PermissionError):
            os.utime(descriptor, ns=(time_ns, time_ns))


def _require_same(descriptor: int, content: IO[bytes], name: str) -> None:
    """It closes `descriptor`."""
    try:
        with open(descriptor, "rb", closefd=False) as there:
            while (chunk := content.read(_CHUNK_BYTES)) == there.read(_CHUNK_BYTES):
                if not chunk:
                    return
    finally:
        os.close(descriptor)
    raise ArchiveError(f"another input is called {name[:200]} too, and has other content")


@contextlib.contextmanager
def _folder_at(root: int, parts: list[str]) -> Iterator[int]:
    """A descriptor of the folder below `root`, made if need be, and reached through no link."""
    current = os.dup(root)
    try:
        for part in parts:
            with contextlib.suppress(FileExistsError):
                os.mkdir(part, dir_fd=current)
            inner = os.open(part, _FOLDER_FLAGS | os.O_NOFOLLOW, dir_fd=current)
            os.close(current)
            current = inner
        yield current
    finally:
        os.close(current)
