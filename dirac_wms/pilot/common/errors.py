"""Why an attempt ended (`Verdict`), and why a transfer to or from one place failed (`Miss`)."""

from __future__ import annotations

import signal
from typing import Literal

from dirac_wms.wire.messages import Outcome

Limit = Literal["memory", "wall", "elapsed", "cpu", "disk"]


class Verdict(Exception):
    """Any outcome but success. The message holds nothing that varies between attempts, so that they group."""

    def __init__(self, outcome: Outcome, message: str, limit: Limit | None = None) -> None:
        super().__init__(message)
        self.outcome = outcome
        self.message = message
        self.limit = limit  # the job's own, if one stopped it

    @classmethod
    def stopped(cls) -> Verdict:
        return cls("stopped", "Stopped at the server's request")

    @classmethod
    def of_exit(cls, code: int) -> Verdict:
        """A signal's number comes negated."""
        if code < 0:
            return cls("failed", f"Ended by signal {-code} ({signal.strsignal(-code)})")
        return cls("failed", f"Exited with code {code}")

    @classmethod
    def of_error(cls, error: Exception, doing: str) -> Verdict:
        """What wasn't foreseen is the node's fault or ours, and never the payload's."""
        if isinstance(error, Verdict):
            return error
        cause = error.strerror if isinstance(error, OSError) and error.strerror else repr(error)
        return cls("lost", f"The pilot could not {doing}: {cause}")


class Miss(Exception):
    """It says nothing of the file there, and trying again at once won't help. `str` gives the cause."""


class Hiccup(Miss):
    """Another try may work."""


class NotOffered(Miss):
    """The server has no token to give for this place, so it counts for nothing."""


class BadCopy(Miss):
    """The place surely lacks the file, or holds other bytes."""
