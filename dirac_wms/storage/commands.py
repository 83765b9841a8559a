"""Runs a protocol's client as a child process, with the file's content passing through a pipe.

A child has its element's own credentials in its environment, and can be ended when it hangs.
"""

import contextlib
import io
import os
import re
import select
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from dirac_wms.core.errors import Unavailable
from dirac_wms.storage.element import ElementSettings, absent, trouble

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_CHUNK_BYTES = 1 << 16
_COMPLAINT_BYTES = 1 << 16
_SHOWN_CHARACTERS = 600
# As Python reports those signals, and as a wrapping shell does.
_CRASH_CODES = {code for number in (signal.SIGABRT, signal.SIGSEGV) for code in (-number, 128 + number)}


class Crashed(Unavailable):
    """The client died by itself, so its answer says nothing sure about the server."""


class Runner:
    """Raises NotFound when `says_absent` accepts a failure's exit code and error output, or else Unavailable.

    A client is ended once it has neither moved data nor finished for the element's time-out.
    """

    def __init__(
        self, settings: ElementSettings, defaults: Mapping[str, str], says_absent: Callable[[int, str], bool]
    ) -> None:
        self.element = settings.name
        self.timeout_seconds = settings.timeout_seconds
        self.environment = {**defaults, **os.environ, **settings.environment}
        self.says_absent = says_absent

    def output(self, command: Sequence[str], action: str, path: str) -> str:
        with io.BufferedReader(_Child(self, command, action, path)) as file:
            return file.read().decode(errors="replace")

    def open(self, command: Sequence[str], path: str) -> BinaryIO:
        """The command's output. A failure raises here if it comes before any data, and else in a read."""
        file = io.BufferedReader(_Child(self, command, "read", path), _CHUNK_BYTES)
        try:
            file.peek(1)
        except BaseException:
            file.close()
            raise
        return file

    def send(self, command: Sequence[str], path: str, source: Path) -> None:
        try:
            with source.open("rb") as content, _Child(self, command, "write", path, fed=True) as child:
                child.feed(content)
        except OSError as error:
            raise trouble(self.element, "write", path, error.strerror) from error


class _Child(io.RawIOBase):
    """Closing it ends the process."""

    _process: subprocess.Popen[bytes] | None = None

    def __init__(
        self, runner: Runner, command: Sequence[str], action: str, path: str, fed: bool = False
    ) -> None:
        self._runner = runner
        self._action = action
        self._path = path
        self._fed = fed
        self._files = contextlib.ExitStack()
        try:
            # A file, since a full pipe would stall a talkative client.
            self._complaints = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                env=runner.environment,
                stdin=subprocess.PIPE if fed else subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if fed else subprocess.PIPE,
                stderr=self._complaints,
                start_new_session=True,
            )
        except OSError as error:
            self._files.close()
            raise trouble(runner.element, action, path, f"{command[0]}: {error.strerror}") from error
        pipe = self._process.stdin or self._process.stdout
        assert pipe
        self._pipe = self._files.enter_context(pipe)
        self._poll = select.poll()
        self._poll.register(pipe, select.POLLOUT if fed else select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        self._await_pipe()
        count = os.readv(self._pipe.fileno(), [buffer])
        if not count:
            self._finish()
        return count

    def feed(self, content: BinaryIO) -> None:
        os.set_blocking(self._pipe.fileno(), False)
        try:
            while chunk := memoryview(content.read(_CHUNK_BYTES)):
                while chunk:
                    self._await_pipe()
                    chunk = chunk[os.write(self._pipe.fileno(), chunk) :]
        except BrokenPipeError:
            # The client's own complaint says more.
            self._finish()
            raise
        self._pipe.close()
        self._finish()

    def close(self) -> None:
        # Before the pipe closes, or a client would take that for the end of the file and keep a part.
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._files.close()
        super().close()

    def _await_pipe(self) -> None:
        if not self._poll.poll(self._runner.timeout_seconds * 1000):
            raise self._silent()

    def _finish(self) -> None:
        assert self._process
        try:
            code = self._process.wait(self._runner.timeout_seconds)
        except subprocess.TimeoutExpired:
            raise self._silent() from None
        if code == 0:
            return
        self._complaints.seek(0)
        text = self._complaints.read(_COMPLAINT_BYTES).decode(errors="replace")
        if not self._fed and self._runner.says_absent(code, text):
            raise absent(self._runner.element, self._path)
        for name, value in self._runner.environment.items():
            if len(value) > 3 and re.search("TOKEN|SECRET|PASSWORD", name):
                text = text.replace(value, "***")
        error = self._trouble(" ".join(text.split())[:_SHOWN_CHARACTERS] or f"its client exited with {code}")
        raise Crashed(str(error)) if code in _CRASH_CODES else error

    def _silent(self) -> Exception:
        return self._trouble(f"no answer for {self._runner.timeout_seconds} s")

    def _trouble(self, cause: str) -> Exception:
        return trouble(self._runner.element, self._action, self._path, cause)
