"""DRMAA's exceptions."""


class DrmaaException(Exception):
    """The base of all the others."""

    _code = 0  # in the C binding

    def __str__(self) -> str:
        """Programs look for the code at the start of the message."""
        text = super().__str__()
        return f"code {self._code}: {text}" if self._code else text


class InternalException(DrmaaException):
    """A fault of the server's or of this module's."""

    _code = 1


class DrmCommunicationException(DrmaaException):
    """The server is out of reach."""

    _code = 2


class AuthorizationException(DrmaaException):
    """The token is missing, is refused, or doesn't allow this."""

    _code = 3


class InvalidArgumentException(DrmaaException, AttributeError):
    """An argument of a call is wrong."""

    _code = 4


class NoActiveSessionException(DrmaaException):
    """`initialize` hasn't been called, or `exit` has."""

    _code = 5


class OutOfMemoryException(DrmaaException, MemoryError):
    """Never raised here."""

    _code = 6


class InvalidContactStringException(DrmaaException):
    """The contact string is malformed, or names a server for which there is no login."""

    _code = 7


class DefaultContactStringException(DrmaaException):
    """No server is known."""

    _code = 8


class NoDefaultContactStringSelectedException(DrmaaException):
    """Never raised here."""

    _code = 9


class DrmsInitException(DrmaaException):
    """The session can't be taken up."""

    _code = 10


class AlreadyActiveSessionException(DrmaaException):
    """A process has one session at a time."""

    _code = 11


class DrmsExitException(DrmaaException):
    """Never raised here."""

    _code = 12


class InvalidAttributeFormatException(DrmaaException, AttributeError):
    """An attribute's value isn't written as DRMAA asks."""

    _code = 13


class InvalidAttributeValueException(DrmaaException, AttributeError):
    """An attribute can't have this value."""

    _code = 14


class ConflictingAttributeValuesException(DrmaaException, AttributeError):
    """Two attributes rule each other out."""

    _code = 15


class TryLaterException(DrmaaException):
    """It can't be done yet."""

    _code = 16


class DeniedByDrmException(DrmaaException):
    """The job is refused, and would be again."""

    _code = 17


class InvalidJobException(DrmaaException):
    """The job is unknown, or has been reaped."""

    _code = 18


class ResumeInconsistentStateException(DrmaaException):
    """The job isn't suspended."""

    _code = 19


class SuspendInconsistentStateException(DrmaaException):
    """The job isn't running."""

    _code = 20


class HoldInconsistentStateException(DrmaaException):
    """The job has started."""

    _code = 21


class ReleaseInconsistentStateException(DrmaaException):
    """The job isn't held."""

    _code = 22


class ExitTimeoutException(DrmaaException):
    """The time ran out first. Nothing was reaped."""

    _code = 23


class IllegalStateException(DrmaaException):
    """Never raised here."""


class InvalidJobTemplateException(DrmaaException):
    """The template has been deleted, or isn't one."""


class UnsupportedAttributeException(DrmaaException, AttributeError):
    """Never raised here, since every attribute is supported."""
