"""Errors meant for people: each has a stable code and a message that names the cause."""


class WmsError(Exception):
    """The base class. `details` holds values that a program can act on."""

    code = "error"

    def __init__(self, message: str, **details: object) -> None:
        super().__init__(message)
        self.message = message
        self.details = details


class BadInput(WmsError):
    code = "bad_input"


class JdlError(BadInput):
    """A job description is wrong. The message starts with `file:line:column: `."""

    code = "bad_jdl"


class TooLarge(BadInput):
    code = "too_large"


class NotFound(WmsError):
    code = "not_found"


class NotAuthenticated(WmsError):
    code = "not_authenticated"


class NotPermitted(WmsError):
    code = "not_permitted"


class Conflict(WmsError):
    """The request is well formed, but the present state doesn't allow it."""

    code = "conflict"


class MissingSandboxes(Conflict):
    """The server lacks the archives whose hashes are in `details["sha256"]`. Upload them and repeat."""

    code = "missing_sandboxes"


class StaleAttempt(Conflict):
    code = "stale_attempt"


class Unavailable(WmsError):
    """The server, its database or its store is out of reach for now. Repeating the request is safe."""

    code = "unavailable"


class Misdirected(WmsError):
    """This server leaves that service to others, and has done nothing."""

    code = "misdirected"


class TimedOut(WmsError):
    code = "timed_out"


class JobFailed(WmsError):
    """A job that was waited for didn't succeed. `details["job"]` is its record."""

    code = "job_failed"
