"""A session's link to the server, for any number of threads."""

import hashlib
import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dirac_wms.client.credentials import find_endpoint
from dirac_wms.client.records import Listener
from dirac_wms.client.session import Session
from dirac_wms.core import errors as ours
from dirac_wms.drmaa import errors
from dirac_wms.wire.endpoint import split_urls
from dirac_wms.wire.transport import Connection

log = logging.getLogger("dirac_wms.drmaa")

PATIENCE_SECONDS = 120.0
_SLACK_SECONDS = 10.0
_REMEMBERED_WARNINGS = 1000
_CONTACT = re.compile(r"(?:session=([\w.-]{1,200}))?(?:(?:^|;)(?:server=)?(https?://[^;]+))?", re.ASCII)
_TRANSLATIONS: dict[type[ours.WmsError], type[errors.DrmaaException]] = {
    ours.Unavailable: errors.DrmCommunicationException,
    ours.NotAuthenticated: errors.AuthorizationException,
    ours.NotPermitted: errors.AuthorizationException,
}


class Warnings(Listener):
    """Logs each once, since a program may submit one template thousands of times."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self.is_muted = False  # a call that the session's end breaks off is no outage

    def warned(self, message: str) -> None:
        if message not in self._given and not self.is_muted:
            if len(self._given) < _REMEMBERED_WARNINGS:
                self._given.add(message)
            log.warning("DRMAA: %s", message)


@contextmanager
def translated(otherwise: type[errors.DrmaaException]) -> Iterator[None]:
    """`otherwise` stands for a refusal of what was asked."""
    try:
        yield
    except ours.WmsError as error:
        kinds = (theirs for own, theirs in _TRANSLATIONS.items() if isinstance(error, own))
        fallback = errors.InternalException if type(error) is ours.WmsError else otherwise
        raise next(kinds, fallback)(error.message) from None


class Link:
    """A contact string only names a server. The login is found as the command line finds it."""

    def __init__(self, contact: str) -> None:
        parts = _CONTACT.fullmatch(contact.strip())
        if not parts:
            raise errors.InvalidContactStringException(
                "a contact string is empty, a server's URL, session=NAME, or session=NAME;server=URL"
            )
        unknown = errors.InvalidContactStringException if parts[2] else errors.DefaultContactStringException
        try:
            self.endpoint = find_endpoint()
        except ours.WmsError as error:
            raise unknown(error.message) from None
        if parts[2] and set(split_urls(parts[2])).isdisjoint(split_urls(self.endpoint.url)):
            raise unknown(f"it names another server than {self.endpoint.url}: use `dirac-wms login` first")
        self.name = parts[1] or os.urandom(16).hex()
        self.is_new = not parts[1]
        self.contact = f"session={self.name};server={self.endpoint.url}"
        self.listener = Warnings()
        self.is_closed = False
        self.start_afresh()
        with translated(errors.DrmsInitException):
            self._session = Session(self.endpoint, self.listener, PATIENCE_SECONDS)
            self.server = self.call("whoAmI")
        self.owner: str = self.server["owner"]
        # The server never learns the name, which signs what the session will later believe of its jobs.
        self.group = "drmaa-" + hashlib.sha256(f"{self.owner}/{self.name}".encode()).hexdigest()[:16]

    def start_afresh(self) -> None:
        """Also in a forked child, which must not share its parent's claims."""
        self._lock = threading.Lock()
        self._calls = 0
        self._holding: set[Connection] = set()
        self._claimant = os.urandom(16).hex()

    @contextmanager
    def session(self) -> Iterator[Session]:
        with self._lock:
            self.check_open()
            self._calls += 1
        try:
            yield self._session
        except KeyboardInterrupt:
            # A reply may still be on its way.
            self._session.connection.close()
            raise
        finally:
            with self._lock:
                self._calls -= 1
                self._close_if_unused()

    def call(self, operation: str, **params: object) -> Any:
        with self.session() as session:
            return session.call(operation, **params)

    def items(self, operation: str, **params: object) -> list[Any]:
        with self.session() as session:
            return list(session.pages(operation, params))

    def held_call(self, operation: str, seconds: float, deadline: float | None, **params: object) -> Any:
        """The end of the session breaks it off. No outage is waited out beyond the monotonic `deadline`."""
        with self.session() as session:

            def ask() -> Any:
                self.check_open()
                arguments = {**params, "timeoutSeconds": seconds}
                return session.connection.call(operation, arguments, seconds + _SLACK_SECONDS)

            with self._lock:
                self._holding.add(connection := session.connection)
            try:
                return session.repeat(ask, deadline)
            finally:
                with self._lock:
                    self._holding.discard(connection)

    def claim(self, mark: str, ids: list[int]) -> list[int]:
        """Those on which no other process of this session has put the mark."""
        return list(self.call("markJobs", ids=ids, mark=f"{self.group} {mark}", claimant=self._claimant))

    def marked(self, mark: str) -> set[int]:
        return set(self.items("listMarkedJobs", mark=f"{self.group} {mark}"))

    def check_open(self) -> None:
        if self.is_closed:
            raise errors.NoActiveSessionException("the session has ended")

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            self.listener.is_muted = True
            for connection in self._holding:
                connection.abort()
            self._close_if_unused()

    def _close_if_unused(self) -> None:
        if self.is_closed and not self._calls:
            self._session.close()
