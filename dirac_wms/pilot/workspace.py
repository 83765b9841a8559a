"""An attempt's own folders, and the files that catch its standard output and error."""

from __future__ import annotations

import contextlib
import errno
import os
import stat

from dirac_wms.pilot.scratch import Scratch
from dirac_wms.pilot.verdict import Verdict
from dirac_wms.wire.messages import Assignment, FileKind

_LOG_FLAGS = os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK
_NODE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.EMFILE, errno.ENFILE)


class Workspace:
    """The payload runs in `folder`. Its TMPDIR lies beside that, where no output glob can reach it."""

    def __init__(self, scratch: Scratch, job: Assignment) -> None:
        self._scratch = scratch
        self.folder = f"{scratch.path}/{job['job']}.{job['attempt']}"
        self.temporary = f"{self.folder}.tmp"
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

    def create(self) -> None:
        self._scratch.make(self.folder)
        self._scratch.make(self.temporary)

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
        for kind, name in self.log_names.items():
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
                    other = os.open(self.path(self.log_names[kind]), _READ_FLAGS | os.O_NOFOLLOW)
                    if stat.S_ISREG(os.fstat(other).st_mode):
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
            if "/" not in name:
                with contextlib.suppress(OSError):
                    os.unlink(f"{self.folder}/{name}")
        return [folder for folder in (self.temporary, self.folder) if not self._scratch.take_back(folder)]

    def _log_name(self, name: str | None, default: str) -> str:
        return os.path.normpath(name) if name and self.holds(name) else default


def _blame(error: OSError, what: str) -> Verdict:
    return Verdict("lost" if error.errno in _NODE_FAULTS else "failed", f"{what}: {error.strerror}")
