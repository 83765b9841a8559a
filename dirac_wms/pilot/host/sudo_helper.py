"""Runs as a payload's mapped account, and does for the pilot what only that account may.

It starts the payload and adopts its orphans. Its standard input is a socket, on which each command and
answer is a line of JSON. It ends as the payload did, once no process is left and the files are readable.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import select
import signal
import stat
import threading
import time
from typing import Any

from dirac_wms.pilot.common.config import LEAVING_SIGNALS
from dirac_wms.pilot.host import filters, procfs, safe_fs
from dirac_wms.pilot.host.process_access import adopt_orphans, prctl
from dirac_wms.pilot.host.signals import signal_all
from dirac_wms.pilot.host.usage import Meter, Sample, measure_disk

_PR_SET_DUMPABLE = 4
_LINE = 0
# A larger input stays the pilot's, and the payload may do anything to it but change its mode or times.
_LARGEST_COPY_BYTES = 32 * 1024 * 1024
_KEPT_VARIABLES = ("PATH", "HOME", "USER", "LOGNAME")
_DISK_WAIT_SECONDS = 0.05


def main(own: str, script: str, fifo: str, step: str, *logs: str) -> None:
    """It first says `step` on the wrapper scripts' FIFO, which fails if the pilot has gone.

    `logs` are the files that the pilot goes on writing to.
    """
    with open(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK), "w") as steps:
        steps.write(step)
    # The payload can then neither trace this process nor take its socket.
    prctl(_PR_SET_DUMPABLE, 0)
    adopt_orphans()
    for name in os.listdir(own):
        _take_over(f"{own}/{name}", 0o700 if name == "tmp" else 0o755, logs)
    status = _Helper(own).run(script)
    _hand_back(own)
    if (code := os.waitstatus_to_exitcode(status)) < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


class _Helper:
    def __init__(self, own: str) -> None:
        self._own = own
        self._meter = Meter()
        self._filters = filters.Filters()
        self._filter_name = ""  # of one that ran at the last sample
        self._disk = (0, 0.0)
        self._counting: threading.Thread | None = None
        self._heard = b""
        self._spent_seconds = 0.0

    def run(self, script: str) -> int:
        """The payload's wait status."""
        woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        # A batch system sends the others to every process, and the payload has a right to its grace.
        for number in LEAVING_SIGNALS:
            signal.signal(number, lambda *_: self._note_filter())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        leader, status, listening = self._spawn(script), None, [woken, _LINE]
        while True:
            try:
                pid, ending = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return self._filters.noted(status or 0, f"{self._own}/tmp")
            if pid == leader:
                status = ending
            if pid:
                continue
            if _LINE not in listening:
                signal_all(_members, signal.SIGKILL)
            elif status is not None:
                signal_all(self._leftovers, signal.SIGKILL)
            ready = select.select(listening, [], [], None if status is None else filters.LOOK_SECONDS)[0]
            if woken in ready:
                os.read(woken, 65536)
            if _LINE in ready and not self._listen():
                listening.remove(_LINE)

    def _note_filter(self) -> None:
        """The signal ends it too, which spoils a checkpoint. The pilot can't see this account's pipes."""
        if name := filters.running_filter(_members()) or self._filter_name:
            with contextlib.suppress(OSError):
                safe_fs.replace_file(f"{self._own}/tmp", filters.NOTE, os.fsencode(name), 0o644)

    def _leftovers(self) -> list[int]:
        spared = self._filters.among(members := _members())
        return [pid for pid in members if pid not in spared]

    def _spawn(self, script: str) -> int:
        environment = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
        environment[procfs.MARKER] = f"{self._own}/job"
        # Not every Python's posix_spawn can start a session.
        if leader := os.fork():
            return leader
        try:
            # Within a session, any account may send CONT to any other.
            os.setsid()
            os.dup2(os.open(os.devnull, os.O_RDONLY), _LINE)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.execve("/bin/sh", ["sh", script], environment)
        finally:
            os._exit(1)

    def _listen(self) -> bool:
        """False once the pilot has gone."""
        try:
            data = os.read(_LINE, 65536)
        except OSError:
            return False
        *lines, self._heard = (self._heard + data).split(b"\n")
        for line in filter(None, lines):
            with contextlib.suppress(OSError, ValueError):
                self._obey(*json.loads(line))
        return bool(data)

    def _obey(self, order: str, *arguments: Any) -> None:
        if order == "signal":
            if arguments[0] == signal.SIGTERM:
                self._note_filter()
            signal_all(_members, arguments[0])
        elif order == "sample":
            self._filter_name = filters.running_filter(_members())
            os.write(_LINE, json.dumps(self._sample(*arguments)).encode() + b"\n")
        elif arguments[2] is None:
            os.unlink(os.path.join(*arguments[:2]))
        else:
            safe_fs.replace_file(arguments[0], arguments[1], bytes.fromhex(arguments[2]), 0o600)

    def _sample(self, with_disk: bool) -> Sample:
        if with_disk and not (self._counting and self._counting.is_alive()):
            # A large folder must not hold up a signal. Its size then comes with a later sample.
            self._counting = threading.Thread(target=self._count, daemon=True)
            self._counting.start()
            self._counting.join(_DISK_WAIT_SECONDS)
        sample, times = self._meter.sample(_members()), os.times()
        reaped = times.children_user + times.children_system
        before, self._spent_seconds = self._spent_seconds, time.thread_time()
        cost = self._spent_seconds - before if before else 0.0
        return Sample(sample.cpu_seconds + reaped, sample.peak_bytes, *self._disk, cost)

    def _count(self) -> None:
        self._disk = measure_disk([self._own])


def _members() -> list[int]:
    return procfs.with_descendants([os.getpid()])[1:]


def _take_over(path: str, mode: int, logs: tuple[str, ...]) -> None:
    """Puts this account's own copy in place of what the pilot staged, since only an owner may `chmod`."""
    status = os.lstat(path)
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(new := _beside(path))
        os.chmod(new, 0o755)
        for name in os.listdir(path):
            _take_over(f"{path}/{name}", mode, logs)
            os.rename(f"{path}/{name}", f"{new}/{name}")
        os.rename(new, path)
    elif stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid():
        # From before a checkpoint. Only the credentials in TMPDIR must be private again.
        if not mode & 0o077 and status.st_nlink == 1:
            os.chmod(path, status.st_mode & mode)
    elif stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_COPY_BYTES and path not in logs:
        _copy_in_place(path, status, mode if status.st_mode & 0o100 else mode & 0o666)


def _hand_back(own: str) -> None:
    """Opens everything to the pilot. The folder above keeps all other accounts out."""
    for path, status in safe_fs.walk(own):
        with contextlib.suppress(OSError):
            if stat.S_ISDIR(status.st_mode):
                os.chmod(path, 0o777)
            elif stat.S_ISREG(status.st_mode) and status.st_mode & 0o044 != 0o044:
                mode = status.st_mode & 0o777 | 0o044
                if status.st_nlink > 1:
                    # Its other name may be a private file in the account's home.
                    _copy_in_place(path, status, mode)
                else:
                    os.chmod(path, mode)


def _copy_in_place(path: str, status: os.stat_result, mode: int) -> None:
    with open(path, "rb") as source, open(new := _beside(path), "xb") as copy:
        while chunk := source.read(1024 * 1024):
            copy.write(chunk)
    os.chmod(new, mode)
    os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.rename(new, path)


def _beside(path: str) -> str:
    return f"{os.path.dirname(path)}/.{os.urandom(8).hex()}"
