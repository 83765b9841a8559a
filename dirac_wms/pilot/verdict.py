"""Why an attempt ends as it does."""

from __future__ import annotations

from dirac_wms.wire.messages import Outcome


class Verdict(Exception):
    """Any outcome but success. The message holds nothing that varies between attempts, so that they group."""

    def __init__(self, outcome: Outcome, message: str) -> None:
        super().__init__(message)
        self.outcome = outcome
        self.message = message

    @classmethod
    def stopped(cls) -> Verdict:
        return cls("stopped", "Stopped at the server's request")

    @classmethod
    def of_error(cls, error: Exception, doing: str) -> Verdict:
        """What wasn't foreseen is the node's fault or ours, and never the payload's."""
        if isinstance(error, Verdict):
            return error
        cause = error.strerror if isinstance(error, OSError) and error.strerror else repr(error)
        return cls("lost", f"The pilot could not {doing}: {cause}")
