"""The Job Monitoring Service: answers questions about jobs, and changes nothing."""

import signal
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict, TypeVar

import msgspec
import sqlalchemy as sa

from dirac_wms.core.errors import NotPermitted
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import PAGE_ROWS
from dirac_wms.core.records import DataRecord, HistoryRecord, JobRecord, Tally
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import attempts, history, jobs, pilots, results
from dirac_wms.services.data.catalogue import data_records
from dirac_wms.services.data.replicas import files_made_by
from dirac_wms.services.forecast.service import Forecaster
from dirac_wms.services.jobdb.families import sealed
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS
from dirac_wms.services.jobdb.reader import Found, JobReader, in_archive, next_page
from dirac_wms.services.jobdb.records import Page, iso_time, job_records
from dirac_wms.services.jobdb.selection import Selection
from dirac_wms.services.monitoring.search import Filters, Search
from dirac_wms.wire.messages import Node

T = TypeVar("T")

_JOBS_A_PAGE = 1000
_SIGNALS = {each.value: each.name for each in signal.Signals}
_PARENTS_SHOWN = 20
_MOST_COUNTED = 1000
_STATES_OF = sa.select(jobs.c.state).where(jobs.c.id.in_(KEYS))
_HISTORY = sa.select(history).where(history.c.job_id.in_(KEYS)).order_by(history.c.job_id, history.c.id)
_ATTEMPTS = (
    sa.select(
        attempts,
        pilots.c.site,
        pilots.c.ce,
        pilots.c.batch_id.label("pilot_batch_id"),
        pilots.c.node.label("pilot_node"),
        pilots.c.lease_seconds,
        *results.c[2:],
    )
    .join(pilots, pilots.c.id == attempts.c.pilot_id)
    .outerjoin(results, sa.and_(results.c.job_id == attempts.c.job_id, results.c.number == attempts.c.number))
    .where(attempts.c.job_id.in_(KEYS))
    .order_by(attempts.c.job_id, attempts.c.number)
)


class ParameterRecord(TypedDict):
    JobID: int
    Parameters: dict[str, Any]


class JobCounts(TypedDict):
    counts: dict[str, int]
    exact: bool  # or else there may be more


class Survey(NamedTuple):
    """With what must happen before all can be final: these jobs end, and these parents' subjobs change."""

    tally: Tally
    to_end: set[int]
    to_change: set[int]


def shown_records(tx: Transaction, page: list[Job]) -> dict[int, JobRecord]:
    """By id, from either database."""
    roots = {job.root_id for job in page}
    archived = roots if in_archive(tx) else sealed(tx, {job.root_id for job in page if job.state in FINAL})
    records = {job.id: record for job, record in zip(page, job_records(tx, page), strict=True)}
    for job in page:
        if job.root_id in archived:
            records[job.id]["Archived"] = True
            records[job.id].pop("Checkpoint", None)
    return records


def _jobs(tx: Transaction, ids: list[int]) -> list[Job]:
    return [Job.from_row(row) for row in tx.rows_in(SELECT_JOBS, ids)]


class JobMonitoring:
    def __init__(self, reader: JobReader, forecaster: Forecaster) -> None:
        self._reader = reader
        self._forecaster = forecaster

    def status(self, caller: Caller, job_id: int) -> JobRecord:
        record = self._reader.job(caller, job_id, lambda tx, job: shown_records(tx, [job])[job_id])
        self._forecaster.describe([record])
        return record

    def records(self, selection: Selection, after: int = 0) -> Page[JobRecord]:
        if not after:
            self._reader.check(selection)
        page = self._reader.page(selection, after, PAGE_ROWS, shown_records)
        records = [found.details for found in page if found.details]
        self._forecaster.describe(records)
        return Page(records, next_page(page, PAGE_ROWS))

    def tally(self, selection: Selection) -> Tally:
        return self.survey(selection).tally

    def survey(self, selection: Selection) -> Survey:
        """Counts each job once, with a parent's subjobs in its place."""

        def of_parents(tx: Transaction, page: list[Job]) -> dict[int, JobRecord]:
            return shown_records(tx, [job for job in page if job.is_parent])

        self._reader.check(selection)
        counts: Counter[str] = Counter()
        parents: dict[int, JobRecord] = {}
        to_end, to_change, after = set[int](), set[int](), 0
        while True:
            page = self._reader.page(selection, after, PAGE_ROWS, of_parents)
            for job, _, record in page:
                if record:
                    parents[job.id] = record
                if job.parent_id not in parents:
                    if job.state not in FINAL:
                        (to_change if job.parent_id else to_end).add(job.root_id)
                    counts.update(record["Subjobs"] if record else [job.state.value])
            if not (after := next_page(page, PAGE_ROWS)):
                shown = list(parents.values())[:_PARENTS_SHOWN]
                self._forecaster.describe(shown)
                tally: Tally = {"final": not (to_end or to_change), "counts": dict(counts), "parents": shown}
                return Survey(tally, to_end, to_change)

    def search(
        self, caller: Caller, filters: Filters, limit: int, before: int = 0, after: int = 0
    ) -> list[JobRecord]:
        """Newest first. With `after`, those just above that id."""

        def read(tx: Transaction, search: Search) -> list[JobRecord]:
            ids = search.nearest(limit, after, before)
            found = sorted(_jobs(tx, ids), key=lambda job: -job.id)
            return list(shown_records(tx, found).values())

        records = self._searching(caller, filters, read)
        if filters.archived and not filters.parent:
            # The archive still has what they were before they were brought back.
            now = self._reader.live(lambda tx: shown_records(tx, _jobs(tx, [r["JobID"] for r in records])))
            return [record for record in records if now.get(record["JobID"], record).get("Archived")]
        return records

    def counts(self, caller: Caller, filters: Filters) -> JobCounts:
        def read(tx: Transaction, search: Search) -> JobCounts:
            ids, is_exact = search.some(_MOST_COUNTED)
            found = Counter(row.state for row in tx.rows_in(_STATES_OF, ids))
            return {
                "counts": {state.value: found[state] for state in State if found[state]},
                "exact": is_exact,
            }

        return self._searching(caller, filters, read)

    def _searching(self, caller: Caller, filters: Filters, read: Callable[[Transaction, Search], T]) -> T:
        """Among live jobs or else archived ones, but a parent's subjobs wherever they are."""
        if not caller.is_operator:
            if filters.owner not in ("", caller.owner):
                raise NotPermitted("only an operator can list another user's jobs")
            filters = filters._replace(owner=caller.owner)

        def search(tx: Transaction) -> T:
            return read(tx, Search(tx, filters))

        if filters.parent:
            return self._reader.job(caller, filters.parent, lambda tx, _: search(tx))
        return self._reader.archived(search) if filters.archived else self._reader.live(search)

    def attempts(self, caller: Caller, job_id: int) -> list[dict[str, Any]]:
        rows = self._reader.job(caller, job_id, lambda tx, _: tx.rows_in(_ATTEMPTS, [job_id]))
        return [_parameters(row) | ({"Reason": row.message} if row.message else {}) for row in rows]

    def history(self, selection: Selection, after: int = 0, subjobs: bool = True) -> Page[HistoryRecord]:
        def read(tx: Transaction, page: list[Job]) -> dict[int, list[HistoryRecord]]:
            steps: dict[int, list[HistoryRecord]] = defaultdict(list)
            for row in tx.rows_in(_HISTORY, [job.id for job in page]):
                steps[row.job_id].append(
                    {
                        "JobID": row.job_id,
                        "Attempt": row.attempt,
                        "Status": row.state,
                        "MinorStatus": row.minor_status,
                        "Source": row.source,
                        "Time": iso_time(row.time),
                    }
                )
            return steps

        page = self._page(selection, after, read, subjobs)
        return Page([step for found in page for step in found.details or ()], next_page(page, _JOBS_A_PAGE))

    def data(self, selection: Selection, after: int = 0) -> Page[DataRecord]:
        page: list[Found[None]] = self._page(selection, after, lambda tx, page: {})
        ids = [found.job.id for found in page]
        made = self._reader.live(lambda tx: data_records(tx, files_made_by(tx, ids)))
        return Page(made, next_page(page, _JOBS_A_PAGE))

    def parameters(self, selection: Selection, after: int = 0) -> Page[ParameterRecord]:
        def last_attempts(tx: Transaction, page: list[Job]) -> dict[int, Any]:
            shown = {job.id: job.attempts for job in page}
            return {
                row.job_id: row
                for row in tx.rows_in(_ATTEMPTS, list(shown))
                if row.number <= shown[row.job_id]
            }

        page = self._page(selection, after, last_attempts)
        items: list[ParameterRecord] = [
            {"JobID": job.id, "Parameters": _parameters(last) if last else {}} for job, _, last in page
        ]
        return Page(items, next_page(page, _JOBS_A_PAGE))

    def _page(
        self,
        selection: Selection,
        after: int,
        details: Callable[[Transaction, list[Job]], Mapping[int, T]],
        subjobs: bool = True,
    ) -> list[Found[T]]:
        reader = self._reader
        if not after:
            reader.check(selection)
        whole = reader.with_subjobs(selection, reader.parents(selection)) if subjobs else selection
        return reader.page(whole, after, _JOBS_A_PAGE, details)


def _ending(status: int) -> dict[str, Any]:
    if not status:
        return {"Signal": None, "CoreDumped": None}
    number = status & 0x7F
    return {"Signal": _SIGNALS.get(number, f"SIG{number}"), "CoreDumped": status != number}


def _parameters(attempt: Any) -> dict[str, Any]:
    # In direct mode the pilot is the agent, whose node says nothing of the job's.
    text = attempt.node or (None if attempt.lease_seconds else attempt.pilot_node)
    node = msgspec.json.decode(text, type=Node) if text else None
    values = {
        "Attempt": attempt.number,
        "Speculative": attempt.speculative,
        "ProgramVersion": attempt.version if attempt.version > 1 else None,
        "Site": attempt.site,
        "CEName": f"{attempt.site}/{attempt.ce}",
        "PilotID": attempt.pilot_id,
        "LocalBatchId": attempt.batch_id or attempt.pilot_batch_id,
        "WorkerNode": node and node["host"],
        "Memory": node and node["total"]["memory_mb"],
        **{name: node and node["attributes"].get(name) for name in ("Model", "CPU", "Platform")},
        "Cores": attempt.cores,
        "MatchTime": iso_time(attempt.matched_at),
        "StartTime": attempt.started_at and iso_time(attempt.started_at),
        "EndTime": attempt.closed_at and iso_time(attempt.closed_at),
        "Outcome": attempt.outcome,
        "ExitCode": attempt.exit_code,
        **_ending(attempt.ending_signal or 0),
        "CPUConsumed": attempt.cpu_seconds,
        "ExecutionTime": attempt.wall_seconds,
        "PeakMemory": attempt.memory_mb,
    }
    reserved = {name.lower() for name in values}
    own = msgspec.json.decode(attempt.parameters or "{}", type=dict[str, str])
    values |= {name: value for name, value in own.items() if name.lower() not in reserved}
    return {name: value for name, value in values.items() if value is not None}
