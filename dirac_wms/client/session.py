"""A connection that outlasts an outage, and whose faults are the project's own errors."""

import _thread
import http.client
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from dirac_wms.client.credentials import find_endpoint
from dirac_wms.client.records import Listener
from dirac_wms.core import errors
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Busy, Refused, Unreachable, WireError
from dirac_wms.wire.retry import pause_seconds, retrying
from dirac_wms.wire.transport import Connection

T = TypeVar("T")

# A server that has never answered is more likely mistyped or stopped than restarting.
FIRST_CONTACT_SECONDS = 3.0
_SILENCE_SECONDS = 60.0
# The server says nothing until it has changed the last of a million jobs.
_BULK_SILENCE_SECONDS = 900.0
_SLOWEST_BYTES_A_SECOND = 1024 * 1024
_LONGEST_PAUSE_SECONDS = 2.0
_BROKEN_OFF = (ConnectionResetError, BrokenPipeError, http.client.IncompleteRead)
_ERRORS = {
    kind.code: kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, errors.WmsError)
}


class _Connections:
    """One for each thread, and new ones for a forked process."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._by_thread: dict[tuple[int, int], Connection] = {}
        self.farewell = ""
        self.warning = ""  # the last that was passed on

    def own(self) -> Connection:
        if self.farewell:
            raise errors.Unavailable(self.farewell)
        key = os.getpid(), _thread.get_ident()
        if (connection := self._by_thread.get(key)) is None:
            for other in list(self._by_thread):
                if other[1] not in sys._current_frames() and (left := self._by_thread.pop(other, None)):
                    left.close()
            connection = self._by_thread[key] = Connection(self._endpoint, _SILENCE_SECONDS)
        return connection

    def close(self) -> None:
        for connection in list(self._by_thread.values()):
            connection.close()


class Session:
    """Threads can share it."""

    def __init__(self, endpoint: Endpoint, listener: Listener, patience_seconds: float) -> None:
        self._connections = _Connections(endpoint)
        # A wrong address or certificate setting is refused now.
        self._connections.own()
        self.listener = listener
        self._patience_seconds = patience_seconds
        self._reached = False

    @property
    def connection(self) -> Connection:
        """The calling thread's."""
        return self._connections.own()

    def close(self, farewell: str = "") -> None:
        """The next call connects again, unless there is a `farewell` for it to fail with."""
        self._connections.farewell = farewell or self._connections.farewell
        self._connections.close()

    def heard_by(self, listener: Listener) -> "Session":
        """The same connections with another listener."""
        other = object.__new__(Session)
        vars(other).update(vars(self), listener=listener)
        return other

    def call(self, operation: str, **params: object) -> Any:
        """For an operation that is safe to repeat."""
        return self.repeat(lambda: self._send(operation, params))

    def call_once(self, operation: str, **params: object) -> Any:
        """It is repeated only when a busy server has said that it did nothing."""
        return self.repeat(lambda: self._send(operation, params, once=True), only=Busy)

    def pages(self, operation: str, params: Mapping[str, object], start: int | str = 0) -> Iterator[Any]:
        """The items of every page."""
        after = start
        while True:
            page = self.call(operation, **params, after=after)
            yield from page["items"]
            after = page["next"]
            if not after:
                return

    @contextmanager
    def connection_for(self, size: int) -> Iterator[Connection]:
        """For a catalogue file: the server is silent while it copies one to or from a storage element."""
        seconds = size / _SLOWEST_BYTES_A_SECOND
        if seconds < _SILENCE_SECONDS / 2:
            yield self.connection
            return
        with Connection(self.connection.endpoint, _SILENCE_SECONDS + seconds) as connection:
            yield connection

    def repeat(
        self, action: Callable[[], T], deadline: float | None = None, only: type[Unreachable] = Unreachable
    ) -> T:
        """Runs `action` again while the server is out of reach, but not after the monotonic `deadline`."""
        started = time.monotonic()
        try:
            try:
                result = action()
            except only as error:
                self._reached |= isinstance(error, Busy)
                pause = pause_seconds(1, 0, error)
                seconds = self._seconds_to_retry(error, started, deadline)
                if seconds <= pause:
                    raise
                if seconds > FIRST_CONTACT_SECONDS:
                    self.listener.warned(f"{error}; trying again for up to {seconds:.0f} seconds")
                time.sleep(pause)
                result = retrying(
                    action, seconds - pause, longest_pause_seconds=_LONGEST_PAUSE_SECONDS, only=only
                )
        except Refused as error:
            self._reached = True
            if self._has_followed_rotation(error):
                return self.repeat(action, deadline, only)
            refusal = _ERRORS.get(error.code, errors.WmsError)(error.message)
            refusal.details = error.details
            raise refusal from None
        except Unreachable as error:
            raise errors.Unavailable(str(error)) from None
        except WireError as error:
            raise errors.WmsError(str(error)) from None
        self._reached = True
        self._pass_on_warning()
        return result

    def use_token(self, token: str) -> None:
        """For all its connections, from their next request."""
        endpoint = self.connection.endpoint
        for each in (endpoint, *endpoint.servers):
            each.token = token

    def _has_followed_rotation(self, error: Refused) -> bool:
        """A `wait` or an upload can outlast a rotation's overlap, and goes on if the new secret is saved."""
        if not (token_id := error.details.get("rotated")):
            return False
        own = self.connection.endpoint
        try:
            if not (found := find_endpoint()).shares_a_server_with(own.url):
                return False
            with Connection(Endpoint(own.url, found.token, own.fingerprint), _SILENCE_SECONDS) as connection:
                if connection.call("whoAmI", {})["tokenId"] != token_id:
                    return False
        except (errors.WmsError, WireError):
            return False
        self.use_token(found.token)
        return True

    def _pass_on_warning(self) -> None:
        if not self._connections.farewell and (text := self.connection.warning) not in (
            "",
            self._connections.warning,
        ):
            self._connections.warning = text
            self.listener.warned(text)

    def _send(self, operation: str, params: Mapping[str, object], once: bool = False) -> Any:
        if once:
            # A request that breaks off on a kept connection is sent again, and one on a new connection isn't.
            self.connection.close()
        only_reads = operation.startswith(("get", "list", "who"))
        return self.connection.call(operation, params, None if only_reads else _BULK_SILENCE_SECONDS)

    def _seconds_to_retry(self, error: Unreachable, started: float, deadline: float | None) -> float:
        seconds = self._patience_seconds
        if not self._reached and not isinstance(error.__context__, _BROKEN_OFF):
            # However long one of several servers took to fail, the others get their chance.
            since = time.monotonic() if len(self.connection.endpoint.servers) > 1 else started
            seconds = min(seconds, since + FIRST_CONTACT_SECONDS - time.monotonic())
        return seconds if deadline is None else min(seconds, deadline - time.monotonic())
