"""A storage element that is a folder, on the server's disk or on a file system that it shares with nodes.

Users can write below the root, so each step down is taken from an open folder and follows no link.
"""

import contextlib
import errno
import io
import os
import secrets
import shutil
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from dirac_wms.core.errors import NotFound, Unavailable
from dirac_wms.storage.element import StorageElement, absent, split_path, trouble
from dirac_wms.wire.privacy import close_to_others, modes_below
from dirac_wms.wire.staging import Place

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_FOLDER = os.O_RDONLY | os.O_DIRECTORY
# The last two are how a link or a file shows, where a folder or a plain file should be.
_NOT_THERE = (errno.ENOENT, errno.ENAMETOOLONG, errno.ENOTDIR, errno.ELOOP)
_WRITE_TRIES = 20


class FolderElement(StorageElement):
    def __init__(self, name: str, root: Path) -> None:
        self.name = name
        self._root = root.absolute()

    def open(self, path: str) -> BinaryIO:
        *folders, name = split_path(path)
        with self._reading(path), self._enter(folders, "read", path) as folder:
            self._plain_file(folder, name, path)
            # The name may have changed hands since, and opening a named pipe would wait for ever.
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.close(descriptor)
                raise absent(self.name, path)
            return io.BufferedReader(_File(descriptor, self.name, path))

    def _write(self, path: str, source: Path) -> None:
        *folders, name = split_path(path)
        try:
            with source.open("rb") as content:
                for _ in range(_WRITE_TRIES):
                    # A delete of its last file may take the folder away before ours is in it.
                    with (
                        contextlib.suppress(FileNotFoundError),
                        self._enter(folders, "write", path, make=True) as folder,
                    ):
                        content.seek(0)
                        return _replace(folder, name, content, modes_below(self._root)[1])
        except NotADirectoryError:
            cause = "one of its folders is a file or a symbolic link"
            raise trouble(self.name, "write", path, cause) from None
        except OSError as error:
            raise trouble(self.name, "write", path, error.strerror) from error
        raise trouble(self.name, "write", path, "its folder keeps being removed")

    def size(self, path: str) -> int:
        *folders, name = split_path(path)
        with self._reading(path), self._enter(folders, "read", path) as folder:
            return self._plain_file(folder, name, path).st_size

    def delete(self, path: str) -> None:
        """Also removes the file's own folder if that is then empty, unless it is the root."""
        *folders, name = split_path(path)
        try:
            with self._enter(folders, "delete", path) as folder:
                os.unlink(name, dir_fd=folder)
        except OSError as error:
            if error.errno not in (*_NOT_THERE, errno.EISDIR):
                raise trouble(self.name, "delete", path, error.strerror) from error
        if folders:
            with contextlib.suppress(OSError), self._enter(folders[:-1], "delete", path) as parent:
                os.rmdir(folders[-1], dir_fd=parent)

    def place(self, path: str, write: bool) -> Place:
        place = Place(element=self.name, way="folder", address=str(self._root.joinpath(*split_path(path))))
        if write:
            place["root"], place["server_uid"] = str(self._root), os.geteuid()
        return place

    def close_folders(self, pattern: Sequence[str]) -> None:
        """Makes the folders with these names private, unless others use the root. `*` is any one name."""
        with contextlib.suppress(OSError, Unavailable):
            if not modes_below(self._root)[0] & 0o077:
                self._close_below([], pattern)

    def _close_below(self, folders: list[str], pattern: Sequence[str]) -> None:
        with contextlib.suppress(OSError), self._enter(folders, "close", "/".join(folders)) as folder:
            if not pattern:
                close_to_others(folder)
                return
            for name in os.listdir(folder) if pattern[0] == "*" else pattern[:1]:
                self._close_below([*folders, name], pattern[1:])

    @contextlib.contextmanager
    def _enter(self, folders: Sequence[str], action: str, path: str, make: bool = False) -> Iterator[int]:
        try:
            descriptor = os.open(self._root, _FOLDER)
        except OSError as error:
            # It may only be unmounted, so this says nothing about the file.
            raise trouble(self.name, action, path, f"{self._root}: {error.strerror}") from error
        try:
            for name in folders:
                if make:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, modes_below(self._root)[0], dir_fd=descriptor)
                    # Also when it was there: whoever made it may not have got this far yet.
                    os.fsync(descriptor)
                parent, descriptor = descriptor, os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=descriptor)
                os.close(parent)
            yield descriptor
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in _NOT_THERE:
                raise absent(self.name, path) from None
            raise trouble(self.name, "read", path, error.strerror) from error

    def _plain_file(self, folder: int, name: str, path: str) -> os.stat_result:
        status = os.stat(name, dir_fd=folder, follow_symlinks=False)
        if not stat.S_ISREG(status.st_mode):
            raise NotFound(f"{path!r} on storage element {self.name} is not a plain file")
        return status


class _File(io.RawIOBase):
    def __init__(self, descriptor: int, element: str, path: str) -> None:
        self._file = io.FileIO(descriptor)
        self._element = element
        self._path = path

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: "WriteableBuffer") -> int:
        try:
            return self._file.readinto(buffer)
        except OSError as error:
            raise trouble(self._element, "read", self._path, error.strerror) from error

    def close(self) -> None:
        self._file.close()
        super().close()


def _replace(folder: int, name: str, content: BinaryIO, mode: int) -> None:
    partial = f".partial-{secrets.token_hex(8)}"
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)
    try:
        with open(descriptor, "wb") as file:
            shutil.copyfileobj(content, file, 1 << 20)
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(partial, dir_fd=folder)
        raise
    os.fsync(folder)
