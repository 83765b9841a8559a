"""Runs a batch system's commands and reaches its files: here, as another account, or over SSH."""

import contextlib
import io
import math
import os
import shlex
import signal
import subprocess
import tarfile
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dirac_wms.agents.batch.errors import BatchError, CutOff, LoginNeeded, Rejected, Uncertain
from dirac_wms.agents.batch.ssh import Ssh, is_open
from dirac_wms.agents.settings import CeSettings

_MARK = b"@dirac-wms@"
# The marks part the command's output from a login script's, and its exit code from those of ssh and sudo.
# We may be unable to signal the far side, so it has a time-out of its own.
_WRAPPER = (
    'printf @dirac-wms@; t=; command -v timeout >/dev/null && t="timeout -s KILL $1"; '
    'cd "${2:-$HOME}" 2>/dev/null || [ -z "$2" ] || '
    '{ echo "no folder $2" >&2; printf @dirac-wms@126; exit; }; '
    'shift 2; $t env "$@"; printf @dirac-wms@%s $?'
)
_CANNOT_RUN = (126, 127)
_NO_FILE = 44
_SSH_FAILED = 255
_NO_SESSION = "Session open refused by peer"
_SESSION_PAUSE_SECONDS = 0.2


class _Silent(Uncertain):
    """It timed out with nothing printed, so over SSH not even the wrapper's first mark."""


@dataclass(frozen=True, slots=True)
class Result:
    program: str
    code: int
    data: bytes  # standard output
    stderr: str

    @property
    def stdout(self) -> str:
        return self.data.decode(errors="replace")

    @property
    def complaint(self) -> str:
        """What it said, on one line and with its name."""
        words = " ".join((self.stderr.strip() or self.stdout).split())[-500:]
        words = words or f"exit code {self.code}"
        return words if words.startswith(self.program) else f"{self.program}: {words}"


class Runner:
    """Thread-safe. No word is ever read by a shell, and no command sees the agent's own token.

    `account` is a Unix account to become through sudo. It defaults to the CE's `run_as`.
    """

    def __init__(self, settings: CeSettings) -> None:
        self._settings = settings
        self._turns = threading.Semaphore(settings.max_commands)
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[bytes]] = set()
        self._closed = False
        self._ssh = Ssh(settings)
        self._home = ""
        self._user = ""

    def run(self, words: Sequence[str], *, stdin: bytes = b"", cwd: str = "", account: str = "") -> Result:
        """Returns whatever the exit code. Raises Rejected if it never ran, and Uncertain with no answer."""
        settings, program = self._settings, os.path.basename(words[0])
        variables = {"LC_ALL": "C", **settings.environment}
        if self._is_here(account):
            return self._execute(program, words, stdin, cwd, variables)
        seconds = str(math.ceil(settings.command_timeout_seconds) + 1)
        pairs = [f"{name}={value}" for name, value in variables.items()]
        wrapped = ["/bin/sh", "-c", _WRAPPER, "sh", seconds, cwd, *pairs, *words]
        if account := account or settings.run_as:
            wrapped = ["sudo", "-n", "-H", "-u", account, "--", *wrapped]
        if settings.ssh:
            outer = self._over_ssh(program, shlex.join(wrapped), stdin)
        else:
            outer = self._execute(program, wrapped, stdin, "", {})
        _, began, rest = outer.data.partition(_MARK)
        data, ended, code = rest.rpartition(_MARK)
        if not ended or not code[:3].strip().isdigit():
            lost = began or outer.code < 0 or (settings.ssh and outer.code == _SSH_FAILED)
            said = Result("ssh" if settings.ssh else "sudo", outer.code, b"", outer.stderr).complaint
            raise (Uncertain if lost else Rejected)(f"can't run {program}{self._place(account)}: {said}")
        result = Result(program, int(code[:3]), data, outer.stderr)
        if result.code in _CANNOT_RUN:
            said = " ".join(result.stderr.split())[-300:]
            raise Rejected(f"can't run {program}{self._place(account)}: {said}")
        return result

    def ask(self, words: Sequence[str], *, stdin: bytes = b"", cwd: str = "", account: str = "") -> str:
        """Its standard output. An exit code other than 0 is a BatchError."""
        return _checked(self.run(words, stdin=stdin, cwd=cwd, account=account)).stdout

    def ask_if_able(self, words: Sequence[str]) -> str:
        """Nothing if the command fails, since a site may keep it from users."""
        try:
            return self.ask(words)
        except (LoginNeeded, CutOff):
            raise
        except BatchError:
            return ""

    def user(self) -> str:
        """The Unix account that commands run as, unless they name another."""
        self._user = self._user or self._settings.run_as or self.ask(["id", "-un"]).strip()
        return self._user

    def absolute(self, path: str) -> str:
        """A path on the system's side, where `~` and relative paths mean the home folder."""
        if os.path.isabs(path):
            return path
        if not self._home:
            self._home = str(Path.home()) if self._is_here("") else self.ask(["pwd"]).strip()
        return os.path.normpath(os.path.join(self._home, path.removeprefix("~").lstrip("/")))

    def place(self, folder: str, files: Mapping[str, Path | bytes], account: str = "") -> None:
        """Makes the folder and puts these in it, for the account alone. Bytes become an executable file."""
        try:
            if self._is_here(account):
                os.makedirs(folder, 0o700, exist_ok=True)
                for name, source in files.items():
                    _put(source, Path(folder, name))
                return
            archive = _archive(files)
        except OSError as error:
            raise Rejected(f"can't put the job's files in {folder}: {error}") from None
        script = 'umask 077 && mkdir -p "$1" && cd "$1" && tar xmf -'
        self.ask(["sh", "-c", script, "sh", folder], stdin=archive, account=account)

    def read(self, path: str, offset: int, limit: int, account: str = "") -> bytes | None:
        """Up to `limit` bytes from `offset`, which counts from the end if negative. None with no file."""
        if not self._is_here(account):
            start = str(offset) if offset < 0 else f"+{offset + 1}"
            return self._on_file(f'tail -c {start} "$1" | head -c {limit}', path, account)
        try:
            # Not blocking, in case a job has left a pipe under that name.
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                file.seek(offset if offset >= 0 else max(0, file.seek(0, os.SEEK_END) + offset))
                return file.read(limit)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise BatchError(f"can't read {path}: {error.strerror or error}") from None

    def size(self, path: str) -> int | None:
        """None with no such file."""
        count = self._on_file('wc -c < "$1"', path, "")
        return None if count is None else int(count)

    def siblings(self, path: str) -> list[str]:
        """Files whose names extend this one's, newest first."""
        return self.run(["sh", "-c", 'ls -dt -- "$1"?*', "sh", path]).stdout.splitlines()

    def remove(self, folders: Sequence[str], account: str = "") -> None:
        for start in range(0, len(folders), 200):
            self.ask(["rm", "-rf", "--", *folders[start : start + 200]], account=account)

    def close(self) -> None:
        """Interrupts the commands that are running, and refuses further ones."""
        with self._lock:
            self._closed = True
            for process in self._running:
                _kill(process)
        self._ssh.close()

    def _is_here(self, account: str) -> bool:
        return not (account or self._settings.run_as or self._settings.ssh)

    def _place(self, account: str) -> str:
        return (f" as {account}" if account else "") + (f" on {ssh}" if (ssh := self._settings.ssh) else "")

    def _on_file(self, script: str, path: str, account: str) -> bytes | None:
        guard = f'[ -e "$1" ] || exit {_NO_FILE}; [ -r "$1" ] || {{ echo "cannot read $1" >&2; exit 1; }}'
        result = self.run(["sh", "-c", f"{guard}; {script}", "sh", path], account=account)
        return None if result.code == _NO_FILE else _checked(result).data

    def _over_ssh(self, program: str, command: str, stdin: bytes) -> Result:
        settings, ssh, pause = self._settings, self._ssh, _SESSION_PAUSE_SECONDS
        deadline = time.monotonic() + settings.command_timeout_seconds
        while True:
            route = ssh.route()
            try:
                outer = self._execute(program, [*route.words, command], stdin, "", {})
            except _Silent:
                if settings.ssh_socket:
                    raise CutOff(ssh.login_request(hangs=True)) from None
                raise
            began = _MARK in outer.data
            if began and not route.borrowed:
                ssh.note_admitted()
            if outer.code != _SSH_FAILED:
                return outer
            if not began and not route.borrowed:
                ssh.check_refusal(outer.stderr)
            if began or not route.borrowed or _NO_SESSION not in outer.stderr:
                break
            # The person, or another CE, has the connection's other sessions, and most of those are short.
            if time.monotonic() + pause > deadline:
                cause = f"ssh: {_NO_SESSION}, as when a connection has as many as sshd's MaxSessions"
                raise Rejected(f"can't run {program} on {settings.ssh}: {cause}")
            time.sleep(pause)
            pause *= 1.5
        if route.borrowed and outer.data.count(_MARK) < 2:
            # The wrapper never exits with ssh's code, so it is the connection that failed.
            lost = Result("ssh", outer.code, b"", outer.stderr).complaint
            cause = f"can't run {program} on {settings.ssh}: {lost}"
            raise CutOff(cause if is_open(route.borrowed) else ssh.login_request())
        return outer

    def _execute(
        self, program: str, words: Sequence[str], stdin: bytes, cwd: str, variables: Mapping[str, str]
    ) -> Result:
        seconds = self._settings.command_timeout_seconds
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("DIRAC_WMS_")}
        with self._turns, contextlib.ExitStack() as stack:
            try:
                # Files, because a pipe stays open for as long as any daemon that the command starts.
                out, err = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
                with self._lock:
                    if self._closed:
                        raise Rejected("the agent is stopping")
                    process = subprocess.Popen(
                        words,
                        stdin=subprocess.PIPE,
                        stdout=out,
                        stderr=err,
                        cwd=cwd or None,
                        env={**inherited, **variables},
                        start_new_session=True,
                    )
                    self._running.add(process)
            except OSError as error:
                absent = isinstance(error, FileNotFoundError) and error.filename == words[0]
                cause = "it is not installed, or not on PATH" if absent else error
                raise Rejected(f"can't run {words[0]}: {cause}") from None
            try:
                process.communicate(stdin, seconds)
            except subprocess.TimeoutExpired:
                _kill(process)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=2)
                kind = Uncertain if os.fstat(out.fileno()).st_size else _Silent
                raise kind(f"{program} gave no answer in {seconds:g} s") from None
            finally:
                with self._lock:
                    self._running.discard(process)
            if process.returncode < 0:
                raise Uncertain(f"{program} was ended by signal {-process.returncode}")
            out.seek(0)
            err.seek(0)
            return Result(program, process.returncode, out.read(), err.read().decode(errors="replace"))


def _checked(result: Result) -> Result:
    if result.code:
        raise BatchError(result.complaint)
    return result


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)


def _put(source: Path | bytes, target: Path) -> None:
    if source == target:
        return
    target.unlink(missing_ok=True)
    if isinstance(source, Path):
        # Thousands of queued jobs can then share one copy.
        with contextlib.suppress(OSError):
            os.link(source, target)
            return
    with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _mode(source)), "wb") as file:
        file.write(source if isinstance(source, bytes) else source.read_bytes())


def _mode(source: Path | bytes) -> int:
    return 0o700 if isinstance(source, bytes) else source.stat().st_mode & 0o700


def _archive(files: Mapping[str, Path | bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, source in files.items():
            data = source if isinstance(source, bytes) else source.read_bytes()
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), _mode(source)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
