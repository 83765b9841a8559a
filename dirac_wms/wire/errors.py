"""What can go wrong between two machines."""

from __future__ import annotations


class WireError(Exception):
    """The base class. `str(error)` names the cause."""


class Unreachable(WireError):
    """No whole answer came, or the server said to come back later. Repeating the request is safe."""


class Busy(Unreachable):
    """The server is overloaded, and did nothing with the request. It asks for this long a pause."""

    def __init__(self, message: str, seconds: float = 1.0) -> None:
        super().__init__(message)
        self.seconds = seconds


class StorageDown(Unreachable):
    """The server answered, but a storage element behind it failed. The message has that element's words."""


class Refused(WireError):
    """The server answered, and said no."""

    def __init__(
        self, status: int, code: str, message: str, details: dict[str, object] | None = None
    ) -> None:
        super().__init__(status, code, message, details)
        self.status = status
        self.code = code
        self.message = message
        self.details = details or {}

    def __str__(self) -> str:
        return self.message


class Untrusted(WireError):
    """The other end hasn't proved that it is the server, so it got no token. Repeating doesn't help."""


class ArchiveError(WireError):
    """A sandbox can't be packed or unpacked, for a reason that lies in its content."""


class ArchiveTooLarge(ArchiveError):
    """A sandbox has too many bytes or too many members."""
