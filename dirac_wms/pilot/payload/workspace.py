"""An attempt's own folders, and the files that catch its standard output and error."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Callable, Container, Sequence
from typing import IO, TYPE_CHECKING

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.host import safe_fs
from dirac_wms.pilot.host.scratch import Scratch
from dirac_wms.pilot.payload.input_snapshot import InputSnapshot
from dirac_wms.pilot.payload.job_logs import Barrier, Log
from dirac_wms.pilot.payload.log_mentions import named_logs
from dirac_wms.pilot.payload.seal_outputs import is_borrowed, seal
from dirac_wms.wire.early_reads import READ_TOO_EARLY
from dirac_wms.wire.messages import Assignment, FileKind

if TYPE_CHECKING:
    from dirac_wms.pilot.isolation.sandbox import Sandbox

_READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK
_NODE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.EMFILE, errno.ENFILE)


class Workspace:
    """The payload runs in `folder`. Its TMPDIR lies beside that, where no output glob can reach it.

    Those of an isolated payload are in `own`, which it may change at will, inside `root`, which it may not.
    """

    sandbox: Sandbox | None = None  # whose folders these are, once it has moved in
    is_reused = False  # a payload has run here, and another will
    _is_sealed = False

    def __init__(self, scratch: Scratch, job: Assignment) -> None:
        self._scratch = scratch
        self._job = job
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
        self.earlier_logs: dict[FileKind, IO[bytes]] = {}  # from a checkpoint, until the logs are opened
        self._logs: dict[FileKind, Log] = {}
        self._has_barrier = False
        self._barrier: Barrier | None = None
        self.began_ns = time.time_ns()
        self._inputs = InputSnapshot(self.folder, self.began_ns)

    @property
    def logs(self) -> dict[FileKind, int]:
        """Descriptors of the logs' files, which hold all that has been written so far."""
        for log in self._logs.values():
            log.catch_up()
        return {kind: log.file for kind, log in self._logs.items()}

    @property
    def log_paths(self) -> dict[FileKind, str]:
        return {kind: log.path for kind, log in self._logs.items()}

    @property
    def inputs(self) -> Container[str]:
        """The names of those that the payload has left as they were."""
        return self._inputs

    @property
    def not_for_globs(self) -> Container[str]:
        """A merge would take an input that came back from each subjob for that many results."""
        return self._inputs if self._job.get("merged") else ()

    @property
    def short_temporary(self) -> str:
        """What the payload is told is its TMPDIR. The link is only on this node."""
        return self.temporary if self._job.get("node_groups") else self._scratch.shorten(self.temporary)

    @property
    def staging(self) -> str:
        """For the pilot's own files, if the attempt moves data."""
        return f"{self.temporary}/.dirac-wms"

    @property
    def areas(self) -> list[str]:
        """The folders that the payload writes in."""
        return [self.own] if self.own else [self.folder, self.temporary]

    @property
    def counted(self) -> list[str]:
        """The folders that count against the job's Disk."""
        return [self.own, self.sandbox.system] if self.sandbox else self.areas

    @property
    def own_files(self) -> list[str] | None:
        """What the pilot has made for a payload, if that is only logs at the top of its folder."""
        names = list(self.log_names.values())
        return None if self._post or self._is_sealed or any("/" in name for name in names) else names

    def move_into(self, sandbox: Sandbox) -> None:
        """In place of `create`. Its paths change."""
        self.sandbox, self.root, self.own = sandbox, sandbox.root, f"{sandbox.root}/own"
        self.folder, self.temporary = f"{self.own}/job", f"{self.own}/tmp"
        self._inputs = InputSnapshot(self.folder, self.began_ns)

    def create(self) -> None:
        if self.own:
            for folder in (self.root, self.own, self.folder, self.temporary):
                os.mkdir(folder, 0o700)
        else:
            self._scratch.make(self.folder)
            self._scratch.make(self.temporary)

    def note_inputs(self) -> None:
        """Once all are in, so that they can be told from what the payload makes. It blocks."""
        # A merge may have a million, and keeps track of them itself.
        if "merge" not in self._job:
            self._inputs.add_everything()
            self._inputs.seal()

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
            with contextlib.suppress(FileNotFoundError), safe_fs.pinned(self.temporary) as here:
                os.unlink(f"{here}/{name}")
        else:
            # Another account makes its own copy when it starts, and `root` keeps all others out.
            safe_fs.replace_file(self.temporary, name, data, 0o600 if self.uid is None else 0o644)
        return f"{self.temporary}/{name}"

    def open_left(self, path: str) -> int:
        """A descriptor of a file that the payload made, and not of one that it only points to."""
        top = self.own or self._scratch.path
        descriptor = safe_fs.open_file(top, os.path.relpath(path, top))
        if self.uid is not None and is_borrowed(os.fstat(descriptor), self.uid):
            os.close(descriptor)
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return descriptor

    def read_note(self, name: str, most_bytes: int = 100) -> str:
        """The few words that a script of the pilot's has left in the payload's TMPDIR, if any."""
        with contextlib.suppress(OSError), open(self.open_left(f"{self.temporary}/{name}"), "rb") as file:
            return os.fsdecode(file.read(most_bytes)).strip()
        return ""

    def seal(self, check: Callable[[], object] = lambda: None) -> list[str]:
        """After this the pilot may read and write in the folders. Returns the names of links that it cut."""
        if not self.own:
            return []
        self._is_sealed, uid = True, os.geteuid() if self.uid is None else self.uid
        # A launcher that lives has seen the last of the payload's processes go.
        cut = seal(self.own, f"{self.root}/left", uid, check, bool(self.sandbox and self.sandbox.view))
        return [os.path.relpath(link, self.folder) for link in cut]

    def path(self, name: str) -> str:
        return name if name.startswith("/") else f"{self.folder}/{name}"

    def final_path(self, name: str) -> str:
        """As `path`, but a log's name leads to the log even where an input has that name."""
        plain = os.path.normpath(name)
        paths = (log.path for kind, log in self._logs.items() if self.log_names[kind] == plain)
        return next(paths, self.path(name))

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
        """The descriptors for a payload's standard output and error, which may be one. They stay ours."""
        if not self._logs:
            named = named_logs(self._job, self.folder, self.log_names)
            direct = self._job.get("direct_logs", ())
            for kind, name in self.log_names.items():
                try:
                    log = self._logs[kind] = self._make_log(kind, name)
                    if earlier := self.earlier_logs.pop(kind, None):
                        log.begin_with(earlier)
                    is_named = kind in named and not named[kind]
                    is_read = log.path == self.path(name) and (is_named or kind in direct)
                    if not (is_read and log.open_directly(f"{self.post()}/{kind}.direct")):
                        log.open_pipe(f"{self.root}/.dirac-wms.{kind}")
                except OSError as error:
                    raise _blame(error, f"The log {name} can't be made") from None
            if self._has_barrier:
                self._barrier = Barrier(self.post(), list(self._logs.values()))
        return self._logs["stdout"].stream, self._logs.get("stderr", self._logs["stdout"]).stream

    def await_logs(self) -> str:
        """A shell command that waits until the logs' files are up to date. Ask before they are opened."""
        self._has_barrier = True
        return Barrier.shell_line(self.post())

    def log_fault(self, patience_seconds: float = 0.0) -> Verdict | None:
        """Why a log lacks what the payload wrote, if that has been so for at least that long."""
        for kind, log in self._logs.items():
            if log.was_reopened:
                return Verdict(
                    "failed",
                    f"A program opened /dev/{kind}, which overwrites {self.log_names[kind]} when the job "
                    "uses that log as a file. Put `2>&1 | cat` after the program, or read the log "
                    "in an Epilogue",
                )
            if log.reads and log.reads.missed:
                return Verdict(
                    "failed",
                    f"{READ_TOO_EARLY[kind]}. Read it in an Epilogue, or name {self.log_names[kind]} in "
                    "Arguments or your script, and not /dev/stdout or /dev/stderr",
                )
            if (error := log.fault) and time.monotonic() - log.fault_since >= patience_seconds:
                return _blame(error, f"The log {self.log_names[kind]} can't be written")
        return None

    def unsavable_log(self) -> Verdict | None:
        """Why a checkpoint that is made now would lack what the payload has written."""
        for kind, log in self._logs.items():
            log.catch_up()
            log.check_stream()
            with contextlib.suppress(OSError):
                if self._is_replaced(kind, log):
                    name = self.log_names[kind]
                    return Verdict(
                        "failed", f"A checkpoint can't hold the log {name}, since the job replaced it"
                    )
        return self.log_fault()

    def settle_logs(self) -> dict[FileKind, int]:
        """Their sizes, once the payload has ended."""
        self._close_streams()
        sizes = {}
        for kind, log in self._logs.items():
            with contextlib.suppress(OSError):
                if self._is_replaced(kind, log):
                    self._adopt(kind, log)
            sizes[kind] = os.fstat(log.file).st_size
        return sizes

    def vacate(self) -> list[str]:
        """Does the quick part of cleaning up, and returns the folders that are left to remove."""
        self._close_streams()
        logs, self._logs = self._logs, {}
        for kind, log in logs.items():
            os.close(log.file)
            name = self.log_names[kind]
            # Deeper down, the payload may have put a link to somewhere else on the way.
            if "/" not in name and not self.own:
                with contextlib.suppress(OSError):
                    os.unlink(f"{self.folder}/{name}")
        if self.own:
            return [] if self.sandbox else [self.root]
        left = [folder for folder in (self.temporary, self.folder) if not self._scratch.take_back(folder)]
        return [*left, self._post] if self._post else left

    def _is_replaced(self, kind: FileKind, log: Log) -> bool:
        name, status = self.log_names[kind], os.fstat(log.file)
        if log.path == self.path(name):
            return not os.path.samestat(status, os.lstat(log.path))
        return not status.st_size and self._inputs.has_changed(name)

    def _close_streams(self) -> None:
        if self._barrier:
            self._barrier.close()
            self._barrier = None
        for log in self._logs.values():
            log.close_stream()

    def _log_name(self, name: str | None, default: str) -> str:
        """As `output` will call it: one from outside the folder goes by its base name."""
        if not name or name == default:
            return default
        name = os.path.normpath(name)
        name = name if self.holds(name) else os.path.basename(name)
        return default if name in ("", ".", "..") else name

    def _make_log(self, kind: FileKind, name: str) -> Log:
        """An input that is in its way stays as it is, and the log is kept outside the folder."""
        try:
            if "/" in name:
                os.makedirs(os.path.dirname(self.path(name)), exist_ok=True)
            return Log(self.path(name))
        except (FileExistsError, NotADirectoryError):
            return Log(f"{self.post()}/{kind}")

    def _adopt(self, kind: FileKind, log: Log) -> None:
        """A file that the payload put in a log's place, as `sed -i` does, goes before what it wrote later."""
        with open(self.open_left(self.path(self.log_names[kind])), "rb") as other:
            if log.unlinked_at is None:
                os.dup2(other.fileno(), log.file, inheritable=False)
                log.path = self.path(self.log_names[kind])
                return
            try:
                with open(path := f"{self.post()}/{kind}.joined", "x+b") as joined:
                    shutil.copyfileobj(other, joined)
                    with open(log.file, "rb", closefd=False) as later:
                        later.seek(log.unlinked_at)
                        shutil.copyfileobj(later, joined)
                    joined.flush()
                    os.dup2(joined.fileno(), log.file, inheritable=False)
                log.path = path
            except OSError as error:
                log.fault = error


def _blame(error: OSError, what: str) -> Verdict:
    return Verdict("lost" if error.errno in _NODE_FAULTS else "failed", f"{what}: {error.strerror}")
