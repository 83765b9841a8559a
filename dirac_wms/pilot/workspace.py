"""An attempt's own folders, and the files that catch its standard output and error."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Sequence

from dirac_wms.pilot import folders
from dirac_wms.pilot.scratch import Scratch
from dirac_wms.pilot.seal import is_borrowed, seal
from dirac_wms.pilot.verdict import Verdict
from dirac_wms.wire.messages import Assignment, FileKind

_LOG_FLAGS = os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK
_NODE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.EMFILE, errno.ENFILE)


class Workspace:
    """The payload runs in `folder`. Its TMPDIR lies beside that, where no output glob can reach it.

    Those of an isolated payload are in `own`, which it may change at will, inside `root`, which it may not.
    """

    def __init__(self, scratch: Scratch, job: Assignment) -> None:
        self._scratch = scratch
        self.root = self.folder = f"{scratch.path}/{job['job']}.{job['attempt']}"
        self.temporary = f"{self.root}.tmp"
        self.own = f"{self.root}/own" if job.get("isolate") else ""
        if self.own:
            self.folder, self.temporary = f"{self.own}/job", f"{self.own}/tmp"
        # Under another account: its id, and once the payload runs, how to have a file written as it.
        self.uid: int | None = None
        self.write_as_payload: Callable[[str, str, bytes | None], object] | None = None
        self._post = ""
        # The folders of a shared file system that a sandbox or a container is to show.
        self.shared: Sequence[str] = ()
        self.log_names: dict[FileKind, str] = {"stdout": self._log_name(job.get("stdout"), "std.out")}
        stderr = self._log_name(job.get("stderr"), "std.err")
        if stderr != self.log_names["stdout"]:
            self.log_names["stderr"] = stderr
        # They stay open, so that a payload that deletes its logs doesn't lose them.
        self.logs: dict[FileKind, int] = {}

    @property
    def staging(self) -> str:
        """For the pilot's own files, if the attempt moves data."""
        return f"{self.temporary}/.dirac-wms"

    @property
    def areas(self) -> list[str]:
        """The folders that the payload writes in."""
        return [self.own] if self.own else [self.folder, self.temporary]

    def create(self) -> None:
        if self.own:
            for folder in (self.root, self.own, self.folder, self.temporary):
                os.mkdir(folder, 0o700)
        else:
            self._scratch.make(self.folder)
            self._scratch.make(self.temporary)

    def post(self) -> str:
        """A folder of the pilot's that this payload can read. If it is isolated, no other can."""
        if not self._post:
            path = f"{self.root}/post" if self.own else f"{self.root}.post"
            os.makedirs(path, 0o700, exist_ok=True)
            os.chmod(path, 0o755 if self.own else 0o700)
            self._post = path
        return self._post

    def place(self, name: str, data: bytes | None) -> str:
        """Puts a small private file in the payload's TMPDIR, or with None removes it. Returns its path."""
        if self.write_as_payload:
            self.write_as_payload(self.temporary, name, data)
        elif data is None:
            with contextlib.suppress(FileNotFoundError), folders.pinned(self.temporary) as here:
                os.unlink(f"{here}/{name}")
        else:
            # Another account makes its own copy when it starts, and `root` keeps all others out.
            folders.replace_file(self.temporary, name, data, 0o600 if self.uid is None else 0o644)
        return f"{self.temporary}/{name}"

    def open_left(self, path: str) -> int:
        """A descriptor of a file that the payload made, and not of one that it only points to."""
        top = self.own or self._scratch.path
        descriptor = folders.open_file(top, os.path.relpath(path, top))
        if self.uid is not None and is_borrowed(os.fstat(descriptor), self.uid):
            os.close(descriptor)
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return descriptor

    def seal(self) -> list[str]:
        """After this the pilot may read and write in the folders. Returns the names of links that it cut."""
        if not self.own:
            return []
        cut = seal(self.own, f"{self.root}/left", os.geteuid() if self.uid is None else self.uid)
        return [os.path.relpath(link, self.folder) for link in cut]

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    @staticmethod
    def holds(name: str) -> bool:
        """Whether a name stays inside the folder."""
        return not name.startswith("/") and ".." not in name.split("/")

    def open_input(self, name: str) -> int:
        """A descriptor of the payload's standard input, for the caller to close."""
        try:
            descriptor = os.open(self.path(name) if name else os.devnull, _READ_FLAGS)
        except OSError as error:
            raise _blame(error, f"StdInput {name} can't be read") from None
        os.set_blocking(descriptor, True)
        return descriptor

    def open_logs(self) -> tuple[int, int]:
        """The descriptors of standard output and error, which may be one."""
        for kind, name in () if self.logs else self.log_names.items():
            try:
                if "/" in name:
                    os.makedirs(os.path.dirname(self.path(name)), exist_ok=True)
                self.logs[kind] = os.open(self.path(name), _LOG_FLAGS, 0o666)
            except OSError as error:
                raise _blame(error, f"The log {name} can't be made") from None
        return self.logs["stdout"], self.logs.get("stderr", self.logs["stdout"])

    def settle_logs(self) -> dict[FileKind, int]:
        """Their sizes. A file that the payload put in a log's place, as `sed -i` does, becomes that log."""
        sizes = {}
        for kind, descriptor in self.logs.items():
            status = os.fstat(descriptor)
            if not status.st_nlink:
                with contextlib.suppress(OSError):
                    other = self.open_left(self.path(self.log_names[kind]))
                    status = os.fstat(other)
                    os.dup2(other, descriptor, inheritable=False)
                    os.close(other)
            sizes[kind] = status.st_size
        return sizes

    def vacate(self) -> list[str]:
        """Does the quick part of cleaning up, and returns the folders that are left to remove."""
        logs, self.logs = self.logs, {}
        for kind, descriptor in logs.items():
            os.close(descriptor)
            name = self.log_names[kind]
            # Deeper down, the payload may have put a link to somewhere else on the way.
            if "/" not in name and not self.own:
                with contextlib.suppress(OSError):
                    os.unlink(f"{self.folder}/{name}")
        if self.own:
            return [self.root]
        left = [folder for folder in (self.temporary, self.folder) if not self._scratch.take_back(folder)]
        return [*left, self._post] if self._post else left

    def _log_name(self, name: str | None, default: str) -> str:
        return os.path.normpath(name) if name and self.holds(name) else default


def _blame(error: OSError, what: str) -> Verdict:
    return Verdict("lost" if error.errno in _NODE_FAULTS else "failed", f"{what}: {error.strerror}")
