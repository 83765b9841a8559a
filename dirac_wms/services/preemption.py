"""Evicts the running jobs for which PREEMPT is true."""

from collections.abc import Mapping, Sequence
from typing import Any

from dirac_wms.services.calls import Call
from dirac_wms.services.jobs import Job
from dirac_wms.services.ledger import Ledger


class Preemption:
    def applies(self, call: Call) -> bool:
        return False

    def jobs_to_lock(self, ledger: Ledger, call: Call, held: Sequence[Any]) -> list[int]:
        return []

    def apply(self, ledger: Ledger, call: Call, locked: Mapping[int, Job]) -> None:
        pass
