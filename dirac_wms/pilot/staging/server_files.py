"""Moves one attempt's large files to and from the server, through outages. It blocks."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, TypeVar

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.common.transport import Transport
from dirac_wms.wire.errors import Busy, Refused, StorageDown, Unreachable
from dirac_wms.wire.messages import INPUT_PATH, KEY_HEADER, UPLOAD_PATH, Assignment, FileKind
from dirac_wms.wire.relay import RelayClient
from dirac_wms.wire.retry import pause_seconds, retrying

T = TypeVar("T")

_AT_ONCE = 8
_SERVER_FAULT_TRIES = 3
_LONGEST_OUTAGE_PAUSE_SECONDS = 120.0


class Cancelled(Exception):
    """Nobody wants the transfer any more."""


class Terms:
    """What the server's last reply said. Until the first, the lease is taken to be short."""

    def __init__(self) -> None:
        self.lease_seconds = 20.0
        self.max_sandbox_bytes = 0

    @property
    def longest_pause_seconds(self) -> float:
        """Between tries: soon enough to be heard within the grace period after an outage."""
        return min(self.lease_seconds / 4, 30.0)


class ConnectionPool:
    """The connections that all of a pilot's transfers share, which bounds how many run at once."""

    def __init__(
        self,
        connect: Callable[[], Transport],
        terms: Terms,
        give_up_seconds: float,
        relay: RelayClient | None = None,
    ) -> None:
        self.relay = relay
        self.terms = terms
        self.give_up_seconds = give_up_seconds
        self._idle = [connect() for _ in range(_AT_ONCE)]
        self._free = threading.Semaphore(_AT_ONCE)

    @contextlib.contextmanager
    def connection(self, server_files: ServerFiles) -> Iterator[Transport]:
        with server_files.holding(self._free):
            connection = self._idle.pop()
            try:
                yield connection
            finally:
                self._idle.append(connection)


class ServerFiles:
    """Raises Cancelled after `cancel`, and a WireError when it is refused or has given up."""

    def __init__(self, connections: ConnectionPool, job: Assignment) -> None:
        self.outage: Verdict | None = None  # what `outlast` is waiting out
        self.on_outage: Callable[[Verdict], object] = lambda _: None
        self._patience_seconds = 0.0
        self.relay = connections.relay  # which transfers to storage take too
        self._connections = connections
        self._job = job
        self._cancelled = threading.Event()
        self._lock = threading.Lock()
        self._abort: Callable[[], object] | None = None
        self._headers = {KEY_HEADER: job["key"]}

    def download(self, sha256: str, file: IO[bytes]) -> None:
        path = INPUT_PATH.format(job=self._job["job"], attempt=self._job["attempt"], sha256=sha256)
        self.fetch(path, file)

    def fetch(self, path: str, file: IO[bytes]) -> None:
        def fetch(connection: Transport) -> None:
            file.seek(0)
            file.truncate()
            connection.download(path, file, self._headers)

        self._persist(fetch)

    def upload(self, kind: FileKind, sha256: str, file: IO[bytes], size: int) -> None:
        path = UPLOAD_PATH.format(
            job=self._job["job"], attempt=self._job["attempt"], kind=kind, sha256=sha256
        )

        def send() -> None:
            try:
                self.send(path, file, size)
            except StorageDown as error:
                raise Verdict("unavailable", f"The {kind} can't be stored: {error}") from None

        self.outlast(send)

    def send(self, path: str, file: IO[bytes], size: int) -> None:
        self._persist(lambda connection: connection.upload(path, file, size, self._headers))

    def protect(self, work_seconds: float) -> None:
        """Waiting for storage is worth as long as it would take to do the work again."""
        self._patience_seconds = min(work_seconds, self._connections.give_up_seconds)

    def outlast(self, store: Callable[[], T]) -> T:
        """Repeats `store` while its Verdict is `unavailable`. All files share the time from `protect`."""
        failures = 0
        while True:
            began = time.monotonic()
            try:
                stored = store()
            except Verdict as verdict:
                if failures:
                    self._patience_seconds -= time.monotonic() - began
                if verdict.outcome != "unavailable" or self._patience_seconds <= 0:
                    self.outage = None
                    raise
                self.outage = verdict
                if not failures:
                    self.on_outage(verdict)
            else:
                self.outage = None
                return stored
            failures += 1
            pause = min(pause_seconds(failures + 3, _LONGEST_OUTAGE_PAUSE_SECONDS), self._patience_seconds)
            self._patience_seconds -= pause
            self.pause(pause)

    def call(self, route: str, params: Mapping[str, object]) -> Any:
        path = route.format(job=self._job["job"], attempt=self._job["attempt"])
        return self._persist(lambda connection: connection.post(path, params, self._headers))

    def get(self, path: str, sink: IO[bytes]) -> None:
        """One try, for a caller that has other places to turn to. A busy server's refusal is not a try."""
        self._once(lambda connection: connection.download(path, sink, self._headers))

    def put(self, path: str, file: IO[bytes], size: int) -> None:
        """One try, as `get` is."""
        self._once(lambda connection: connection.upload(path, file, size, self._headers))

    def cancel(self) -> None:
        """From any thread."""
        with self._lock:
            self._cancelled.set()
            if self._abort:
                self._abort()

    def check(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled

    def pause(self, seconds: float) -> None:
        self._cancelled.wait(seconds)
        self.check()

    @contextlib.contextmanager
    def aborting(self, abort: Callable[[], object]) -> Iterator[None]:
        """Meanwhile, `cancel` calls `abort`."""
        with self._lock:
            self.check()
            self._abort = abort
        try:
            yield
        finally:
            with self._lock:
                self._abort = None

    @contextlib.contextmanager
    def holding(self, lock: threading.Semaphore) -> Iterator[None]:
        """Acquires the semaphore, unless the transfer is cancelled first."""
        while not lock.acquire(timeout=0.2):
            self.check()
        try:
            yield
        finally:
            lock.release()

    def _persist(self, transfer: Callable[[Transport], T]) -> T:
        faults = 0

        def once() -> T | StorageDown:
            nonlocal faults
            try:
                return self._run(transfer)
            except Refused as refusal:
                faults += 1
                if refusal.status < 500 or faults >= _SERVER_FAULT_TRIES:
                    raise
                raise Unreachable(refusal.message) from None
            except StorageDown as error:
                faults += 1
                if faults < _SERVER_FAULT_TRIES:
                    raise
                return error

        # Our own server is waited for, but not an element behind it, of which the job's owner should hear.
        if isinstance(result := self._retrying(once, Unreachable), StorageDown):
            raise result
        return result

    def _once(self, transfer: Callable[[Transport], T]) -> T:
        return self._retrying(lambda: self._run(transfer), Busy)

    def _retrying(self, action: Callable[[], T], only: type[Unreachable]) -> T:
        seconds, pause = self._connections.give_up_seconds, self._connections.terms.longest_pause_seconds
        return retrying(action, seconds, longest_pause_seconds=pause, only=only, sleep=self._cancelled.wait)

    def _run(self, transfer: Callable[[Transport], T]) -> T:
        with self._connections.connection(self) as connection:
            try:
                with self.aborting(connection.abort):
                    return transfer(connection)
            finally:
                if self._cancelled.is_set():
                    connection.close()
