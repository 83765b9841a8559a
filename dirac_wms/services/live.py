"""The server's side of the live view."""

from collections.abc import Mapping, Sequence
from typing import Any

from dirac_wms.services.calls import Call
from dirac_wms.services.descriptions import Descriptions
from dirac_wms.services.duties import Duty
from dirac_wms.services.jobs import Job
from dirac_wms.services.ledger import JobDb, Ledger
from dirac_wms.services.settings import ServerSettings
from dirac_wms.wire.live import LiveReply


class LiveView:
    def __init__(self, db: JobDb, descriptions: Descriptions, settings: ServerSettings, key: bytes) -> None:
        self.duties: list[Duty] = []

    def jobs_to_lock(self, call: Call) -> list[int]:
        return []

    def exchange(
        self, ledger: Ledger, call: Call, held: Sequence[Any], locked: Mapping[int, Job]
    ) -> LiveReply:
        """In the call's transaction, after its reports. `held` are the pilot's rows of OPEN_ATTEMPTS."""
        return {}
