"""A running campaign's stragglers and time left. They are worked out when somebody asks."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from dirac_wms.core.campaigns.progress import Phase, Progress, parent_state
from dirac_wms.core.campaigns.splitting import Cut
from dirac_wms.core.campaigns.stragglers import Straggler, find_stragglers
from dirac_wms.core.campaigns.time_left import Pace, seconds_left
from dirac_wms.core.records import JobRecord, StragglerRecord, Stragglers
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.database import Transaction
from dirac_wms.services.common.cache import Cache
from dirac_wms.services.forecast.sampling import (
    SAMPLED,
    Sample,
    read_places,
    read_sample,
    read_second_attempts,
)
from dirac_wms.services.forecast.workloads import Workloads
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.reader import JobReader

MOST_PARENTS = 50
_NAMED = 5
# However many people watch a large campaign, it is sampled once in this time.
_REUSE_SECONDS = 2


class Forecast(NamedTuple):
    seconds_left: int | None
    stragglers: Stragglers
    found: list[Straggler]  # not only the worst


class Forecaster:
    """Call it outside any transaction, and only for parents that the caller may see."""

    def __init__(self, db: JobDb, reader: JobReader, descriptions: Descriptions) -> None:
        self._reader = reader
        self._descriptions = descriptions
        self._workloads = Workloads(db, descriptions)
        self._recent: Cache[int, tuple[float, Forecast]] = Cache(200)

    def describe(self, records: Iterable[JobRecord]) -> None:
        """Fills in SecondsLeft and Stragglers, for the first parents that are under way."""
        for record in [record for record in records if _is_under_way(record)][:MOST_PARENTS]:
            if forecast := self.forecast(record["JobID"]):
                is_running = record["Status"] == State.RUNNING
                record["SecondsLeft"] = forecast.seconds_left if is_running else None
                record["Stragglers"] = forecast.stragglers

    def forecast(self, parent_id: int) -> Forecast | None:
        """None before any subjob has ended and after all have, and while a large JDL is being parsed."""

        def read(tx: Transaction) -> Forecast | tuple[Progress, Sample, float] | None:
            parent = load_progress(tx, [parent_id]).get(parent_id)
            if not parent or parent.pace_since is None or not 0 < parent.finished < parent.total:
                return None
            recent = self._recent.get(parent_id)
            if recent and 0 <= tx.now - recent[0] < _REUSE_SECONDS:
                return recent[1]
            return parent, read_sample(tx, parent), tx.now

        seen = self._reader.live(read)
        if seen is None or isinstance(seen, Forecast):
            return seen
        parent, sample, now = seen
        if not self._descriptions.is_ready(parent_id):
            return None
        forecast = self._judge(parent, sample, now)
        if parent.leaves > SAMPLED:
            self._recent.put(parent_id, (now, forecast))
        return forecast

    def _judge(self, parent: Progress, sample: Sample, now: float) -> Forecast:
        runs = self._workloads.described(parent, sample.succeeded + sample.running)
        succeeded, running = runs[: len(sample.succeeded)], runs[len(sample.succeeded) :]
        description = self._descriptions.get(parent.job_id).description
        if cut := description.events.cut if description.is_measured else None:
            # Probes spend their time in other ways than the rest, and a round's are too few to compare.
            succeeded = [run for run in succeeded if run.job_id >= parent.first_id + cut.probes]
            if not succeeded:
                return Forecast(_measured_seconds(cut, sample), {"Count": 0, "Worst": []}, [])
        found = find_stragglers(succeeded, running, more_to_start=sample.unstarted > 0)
        stragglers: Stragglers = {"Count": len(found), "Worst": self.records(found[:_NAMED])}
        if found and not sample.has_all_running:
            stragglers["AtLeast"] = True
        ended = max(parent.finished - parent.pace_from, 0) * sample.ended / parent.finished
        pace = Pace(ended, now - (parent.pace_since or now))
        is_running = parent_state(parent)[0] is State.RUNNING and parent.phase is not Phase.OPEN
        # A straggler should end when its second attempt does.
        ids = [each.run.job_id for each in found]
        fresh = self._reader.live(lambda tx: read_second_attempts(tx, ids)) if ids else {}
        running = [
            run._replace(seconds=fresh[run.job_id][1], place=None) if run.job_id in fresh else run
            for run in running
        ]
        alone = [each for each in found if each.run.job_id not in fresh]
        seconds = seconds_left(succeeded, running, alone, sample.unstarted, pace) if is_running else None
        return Forecast(None if seconds is None else math.ceil(round(seconds, 3)), stragglers, found)

    def records(self, found: list[Straggler]) -> list[StragglerRecord]:
        ids = [each.run.job_id for each in found]
        if not ids:
            return []
        places, seconds = self._reader.live(lambda tx: (read_places(tx, ids), read_second_attempts(tx, ids)))
        records: list[StragglerRecord] = [
            {
                "JobID": run.job_id,
                "Site": places[run.job_id][0],
                "Host": places[run.job_id][1],
                "Seconds": round(run.seconds),
                "UsualSeconds": max(round(usual_seconds), 1),
            }
            for run, usual_seconds in found
            if run.job_id in places
        ]
        for record in (each for each in records if each["JobID"] in seconds):
            record["SecondAttemptSite"] = seconds[record["JobID"]][0]
        return records


def _measured_seconds(cut: Cut, sample: Sample) -> int | None:
    """The time left by what the probes have shown, at as many subjobs at a time as run now."""
    rest = cut.blocks[-1]
    if rest.probe_round or not sample.running:
        return None
    waves = math.ceil(sample.unstarted / sum(run.weight for run in sample.running))
    youngest = min(run.seconds for run in sample.running)
    return math.ceil(waves * rest.seconds + max(rest.seconds - youngest, youngest / 10))


def _is_under_way(record: JobRecord) -> bool:
    counts = record.get("Subjobs", {})
    return record["Status"] not in FINAL and any(counts.get(state) for state in FINAL)
