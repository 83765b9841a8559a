"""Catches a payload's standard output and error.

A shell opens `>/dev/stderr` anew, and empties it if it is a file. So a payload writes to a pipe, and a
thread here moves what arrives to the log's file. One whose script reads its log writes to the file itself.
"""

from __future__ import annotations

import contextlib
import os
import select
import shlex
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from dirac_wms.pilot.payload.log_reading import WatchedReads
    from dirac_wms.pilot.payload.log_reopening import WatchedStream

_CHUNK_BYTES = 64 * 1024
# More than a pipe holds, so a payload that never stops writing can't keep a reader for longer.
_MOST_CHUNKS = 64
# Lines that come one by one are moved in lots, or each would cost a wake-up.
_NAP_SECONDS = 0.001
# But after a pause this many go at once, for a program that is about to read them in the file.
_NAPS_SPARED = 50


class Log:
    """`file` stays open, so that a payload that deletes its log doesn't lose it. For any thread."""

    fault: OSError | None = None  # while the file refuses what has arrived
    fault_since = 0.0
    unlinked_at: int | None = None  # the file's size, when more arrived after it had lost its name
    was_reopened = False  # as a device, while its stream was the file itself
    reads: WatchedReads | None = None  # of the file, while its stream is a pipe
    _direct: WatchedStream | None = None
    _reader = -1
    _unwritten = b""

    def __init__(self, path: str) -> None:
        self.path = path
        self.file = self.stream = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
        self._lock = threading.Lock()

    def open_directly(self, folder: str) -> bool:
        """From now on `stream` is the file itself. False where a loss by that would go unseen."""
        with contextlib.suppress(ImportError, OSError):
            from dirac_wms.pilot.payload.log_reopening import WatchedStream

            self._direct = WatchedStream(self.path, folder)
            self.stream = self._direct.descriptor
        return self._direct is not None

    def open_pipe(self, path: str) -> None:
        """From now on `stream` is a pipe. Its `path` is removed at once, but shows in /proc whose it is."""
        try:
            os.mkfifo(path, 0o600)
        except OSError:
            # Some file systems have none.
            self._reader, self.stream = os.pipe()
            os.set_blocking(self._reader, False)
        else:
            self._reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            self.stream = os.open(path, os.O_WRONLY)
            with contextlib.suppress(ImportError, OSError):
                from dirac_wms.pilot.payload.log_reading import WatchedReads

                self.reads = WatchedReads(self.path, path)
            os.unlink(path)
        _PUMP.add(self._reader, self.catch_up)

    def catch_up(self, chunks: int = _MOST_CHUNKS) -> int:
        """Moves what has arrived to the file, and returns how much that was. Unless 0, call it again."""
        moved = 0
        with self._lock:
            while self._reader >= 0 and chunks:
                reads = self.reads
                data = self._unwritten or (reads.take(self._read, _CHUNK_BYTES) if reads else self._read())
                if data and reads and not self.fault and reads.must_hold():
                    self._unwritten = data
                    return moved or 1
                if not (data and self._write(data)):
                    break
                moved, chunks = moved + len(data), chunks - 1
        return moved

    def complete(self) -> None:
        """Catches up whoever has the file open, and no longer judges its readers."""
        if self.reads:
            self.reads.stop()
        self.catch_up()

    def begin_with(self, earlier: IO[bytes]) -> None:
        """What was written before the checkpoint that the payload starts from. It closes `earlier`."""
        with earlier, open(self.file, "ab", closefd=False) as file:
            earlier.seek(0)
            shutil.copyfileobj(earlier, file)

    def check_stream(self) -> None:
        """Brings `was_reopened` up to date, while the stream stays open."""
        self.was_reopened = bool(self._direct and self._direct.was_reopened())

    def close_stream(self) -> None:
        if self._direct:
            self.was_reopened = self._direct.close()
            self._direct, self.stream = None, self.file
        if self._reader < 0:
            return
        self.complete()
        with self._lock:
            _PUMP.remove(self._reader)
            os.close(self._reader)
            if self.stream != self.file:
                os.close(self.stream)
            self._reader, self.stream = -1, self.file

    def _read(self) -> bytes:
        try:
            return os.read(self._reader, _CHUNK_BYTES)
        except BlockingIOError:
            return b""

    def _write(self, data: bytes) -> bool:
        """On a full disk the rest waits in the pipe, and then the payload does, until the next try."""
        try:
            if self.unlinked_at is None and not (status := os.fstat(self.file)).st_nlink:
                self.unlinked_at = status.st_size
            while data:
                data = data[os.write(self.file, data) :]
        except OSError as error:
            if not self.fault:
                self.fault_since = time.monotonic()
                _PUMP.remove(self._reader)
            self.fault = error
        else:
            if self.fault:
                _PUMP.add(self._reader, self.catch_up)
            self.fault = None
        self._unwritten = data
        return not data


class Barrier:
    """Lets a shell script wait until the logs' files hold all that has been written, through two FIFOs."""

    def __init__(self, folder: str, logs: Sequence[Log]) -> None:
        self._paths = self._paths_in(folder)
        self._logs = logs
        self._lock = threading.Lock()
        self._ends: list[int] = []
        for path, mode in zip(self._paths, (0o622, 0o644)):
            os.mkfifo(path)
            os.chmod(path, mode)
            self._ends.append(os.open(path, os.O_RDWR | os.O_NONBLOCK))
        _PUMP.add(self._ends[0], self._answer)

    @classmethod
    def shell_line(cls, folder: str) -> str:
        """It does nothing where there is no barrier, as when a user runs the script by hand."""
        ask, answer = map(shlex.quote, cls._paths_in(folder))
        return f"[ ! -p {ask} ] || (echo >{ask} && read -r _ <{answer})"

    def close(self) -> None:
        with self._lock:
            _PUMP.remove(self._ends[0])
            for path, end in zip(self._paths, self._ends):
                os.close(end)
                with contextlib.suppress(OSError):
                    os.unlink(path)
            self._ends = []

    @staticmethod
    def _paths_in(folder: str) -> tuple[str, str]:
        return f"{folder}/logs.ask", f"{folder}/logs.answer"

    def _answer(self, _: int) -> int:
        with self._lock, contextlib.suppress(BlockingIOError):
            if self._ends and os.read(self._ends[0], _CHUNK_BYTES):
                for log in self._logs:
                    # What a later step prints is not what it looks for in the log.
                    log.complete()
                os.write(self._ends[1], b"\n")
        return 0


class _Pump:
    """One thread for all pipes, which the first of them starts."""

    def __init__(self) -> None:
        self._movers: dict[int, Callable[[int], int]] = {}
        self._poller = select.epoll()
        self._unstarted = threading.Lock()

    def add(self, reader: int, move: Callable[[int], int]) -> None:
        """`move` is given the most chunks that it may read, and returns how many bytes it moved."""
        self._movers[reader] = move
        self._poller.register(reader, select.EPOLLIN)
        if self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._run, daemon=True).start()

    def remove(self, reader: int) -> None:
        with contextlib.suppress(KeyError):
            del self._movers[reader]
            self._poller.unregister(reader)

    def _run(self) -> None:
        busy: list[int] = []
        rested_at = 0.0
        while True:
            # A pipe is read until it is seen empty, which tells that the file has every line.
            ready = {*busy, *(reader for reader, _ in self._poller.poll(0 if busy else None))}
            moved = {reader: move(1) for reader in ready if (move := self._movers.get(reader))}
            busy = [reader for reader, size in moved.items() if size]
            if ready and max(moved.values(), default=0) < _CHUNK_BYTES // 16:
                now = time.monotonic()
                rested_at = max(rested_at, now - _NAPS_SPARED * _NAP_SECONDS) + _NAP_SECONDS
                if rested_at > now:
                    time.sleep(_NAP_SECONDS)


_PUMP = _Pump()
