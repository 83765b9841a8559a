"""The overview: jobs by state, now and over time, failures by cause, and the sites."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypedDict, TypeVar

from dirac_wms.core.errors import NotPermitted
from dirac_wms.core.identity import Caller
from dirac_wms.core.records import Failure
from dirac_wms.db.database import Transaction
from dirac_wms.services.common.cache import Cache
from dirac_wms.services.common.duties import Duty
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.reader import JobReader
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.matching.sites import SiteRecord, Sites
from dirac_wms.services.monitoring import owner_counts, search_index
from dirac_wms.services.monitoring.owner_counts import SPANS, Count, PeriodName

T = TypeVar("T")

# A reading is shared for this many times as long as it took. So a small server's are nearly fresh, and
# however many pages are open, a large one spends a bounded part of its time on them.
_REUSE, _LONGEST_REUSE_SECONDS = 200, 10.0
_SAMPLES_SECONDS = 30


class Sample(TypedDict):
    Time: str
    States: dict[str, int]


class SiteSummary(TypedDict):
    Site: str
    State: str
    Reason: str
    Available: bool
    Pilots: int
    QueuedPilots: int
    BusyCores: int
    IdleCores: int


class Summary(TypedDict):
    Counted: str
    States: dict[str, int]
    Failures: list[Failure]
    StepSeconds: int
    Samples: list[Sample]
    Sites: list[SiteSummary]


class Summarizer:
    def __init__(self, db: JobDb, reader: JobReader, sites: Sites) -> None:
        self._reader = reader
        self._sites = sites
        self._shared: Cache[Hashable, tuple[float, Any]] = Cache(1000)
        self._one_at_a_time = threading.Lock()
        self.marker, self.sampler = search_index.Marker(db), owner_counts.Sampler(db)
        self.duties = [
            Duty("search index", self.marker.run_once, search_index.INTERVAL_SECONDS),
            Duty("job counts", self.sampler.run_once, owner_counts.INTERVAL_SECONDS),
        ]

    def summary(self, caller: Caller, period: PeriodName, owner: str = "") -> Summary:
        """Of a user's own live jobs. An operator gets everybody's, or one owner's."""
        if not caller.is_operator:
            if owner not in ("", caller.owner):
                raise NotPermitted("only an operator can see another user's jobs")
            owner = caller.owner

        def read_samples(tx: Transaction) -> list[Sample]:
            found = owner_counts.samples(tx, owner, SPANS[period])
            return [{"Time": iso_time(moment), "States": states} for moment, states in found]

        count = self._share(("count", owner), lambda: self._reader.live(lambda tx: _count(tx, owner)))
        return {
            "Counted": iso_time(count["time"]),
            "States": count["states"],
            "Failures": count["failures"],
            "StepSeconds": SPANS[period].step,
            "Samples": self._share(
                (period, owner), lambda: self._reader.live(read_samples), _SAMPLES_SECONDS
            ),
            "Sites": self._share("sites", lambda: [_site(record) for record in self._sites.records()]),
        }

    def _share(self, key: Hashable, read: Callable[[], T], seconds: float = 0) -> T:
        with self._one_at_a_time:
            entry, began = self._shared.get(key), time.monotonic()
            if not entry or began >= entry[0]:
                value, now = read(), time.monotonic()
                seconds = seconds or min(_REUSE * (now - began), _LONGEST_REUSE_SECONDS)
                entry = self._shared.put(key, (now + seconds, value))
        shared: T = entry[1]
        return shared


def _count(tx: Transaction, owner: str) -> Count:
    """Afresh if that is cheap, or if the duty has yet to count."""
    saved = None if owner_counts.are_few(tx, owner) else owner_counts.last_counts(tx, owner)
    return owner_counts.own_count(saved or owner_counts.count_jobs(tx, owner), owner)


def _site(record: SiteRecord) -> SiteSummary:
    ces = record["CEs"]
    return {
        "Site": record["Site"],
        "State": record["State"],
        "Reason": record["Reason"],
        "Available": any(ce["Available"] for ce in ces),
        "Pilots": sum(ce["Pilots"] for ce in ces),
        "QueuedPilots": sum(ce["QueuedPilots"] for ce in ces),
        "BusyCores": sum(ce["BusyCores"] for ce in ces),
        "IdleCores": sum(ce["IdleCores"] for ce in ces),
    }
