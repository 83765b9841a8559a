"""The server's list of where to read or write an attempt's files, which is renewed as it expires."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.staging.server_files import ServerFiles
from dirac_wms.wire.errors import Refused, Unreachable, WireError
from dirac_wms.wire.messages import Outcome

# Presigned URLs last an hour, and a file's earlier places may use up some of that.
_FRESH_SECONDS = 1800.0


class StagingPlan:
    """Waits out the server's outages, and raises a Verdict. A refusal has the outcome `if_refused`."""

    def __init__(self, server_files: ServerFiles, route: str, if_refused: Outcome) -> None:
        self._server_files = server_files
        self._route = route
        self._if_refused = if_refused
        self._params: Mapping[str, object] = {}
        self._answer: Any = None
        self._asked_at = 0.0

    def ask(self, params: Mapping[str, object]) -> Any:
        self._params = params
        self.renew()
        return self._answer

    def current(self) -> Any:
        """The answer to the last question, which is put again before its URLs expire."""
        if time.monotonic() - self._asked_at > _FRESH_SECONDS:
            self.renew()
        return self._answer

    def renew(self) -> None:
        try:
            self._answer = self._server_files.call(self._route, self._params)
        except WireError as error:
            if isinstance(error, Refused) and error.code == "stale_attempt":
                raise Verdict.stopped() from None
            if isinstance(error, Refused) and error.status < 500:
                raise Verdict(self._if_refused, error.message) from None
            cause = "the server is out of reach" if isinstance(error, Unreachable) else error
            raise Verdict("lost", f"The job's data can't be staged: {cause}") from None
        self._asked_at = time.monotonic()
