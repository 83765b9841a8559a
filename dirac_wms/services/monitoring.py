"""The Job Monitoring Service: answers questions about jobs, and changes nothing."""

from collections import Counter
from typing import Any, TypedDict

import msgspec
import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, NotPermitted
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import PAGE_ROWS
from dirac_wms.core.settings import unknown_name
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import attempts, history, jobs, pilots, results
from dirac_wms.services.catalogue import DataRecord, data_records
from dirac_wms.services.jobs import Job
from dirac_wms.services.ledger import JobDb
from dirac_wms.services.records import JobRecord, Page, iso_time, job_records
from dirac_wms.services.replicas import files_made_by
from dirac_wms.services.selection import Selection, require_job
from dirac_wms.wire.messages import Node

_JOBS_A_PAGE = 1000
_PARENTS_SHOWN = 20
_STATES = {state.lower(): state for state in State}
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


class HistoryRecord(TypedDict):
    JobID: int
    Attempt: int
    Status: str
    MinorStatus: str
    Source: str
    Time: str


class ParameterRecord(TypedDict):
    JobID: int
    Parameters: dict[str, Any]


class Tally(TypedDict):
    final: bool
    counts: dict[str, int]
    parents: list[JobRecord]


def next_page(page: list[Job], size: int) -> int:
    return page[-1].id if len(page) == size else 0


class JobMonitoring:
    def __init__(self, db: JobDb) -> None:
        self._db = db

    def status(self, caller: Caller, job_id: int) -> JobRecord:
        return self._db.read(lambda tx: job_records(tx, [require_job(tx, caller, job_id)])[0])

    def records(self, selection: Selection, after: int = 0) -> Page[JobRecord]:
        def read(tx: Transaction) -> Page[JobRecord]:
            if not after:
                selection.check(tx)
            page = selection.page(tx, after, PAGE_ROWS)
            return Page(job_records(tx, page), next_page(page, PAGE_ROWS))

        return self._db.read(read)

    def tally(self, selection: Selection) -> Tally:
        """Counts each job once, with a parent's subjobs in its place."""
        self._db.read(selection.check)
        counts: Counter[str] = Counter()
        parents: dict[int, Job] = {}
        final = True
        for page in selection.pages(self._db, PAGE_ROWS):
            parents.update({job.id: job for job in page if job.is_parent})
            final = final and all(job.state in FINAL for job in page if job.parent_id not in parents)
            counts.update(job.state.value for job in page if job.root_id not in parents)
        for parent in self._db.read(selection.parents) if parents else ():
            counts.update(parent.shown_counts())
        shown = (
            self._db.read(lambda tx: job_records(tx, list(parents.values())[:_PARENTS_SHOWN]))
            if parents
            else []
        )
        return {"final": final, "counts": dict(counts), "parents": shown}

    def search(
        self,
        caller: Caller,
        parent_id: int,
        status: str,
        site: str,
        owner: str,
        group: str,
        limit: int,
        before: int,
    ) -> list[JobRecord]:
        query = sa.select(jobs).order_by(jobs.c.id.desc()).limit(limit)
        if not caller.is_operator:
            if owner not in ("", caller.owner):
                raise NotPermitted("only an operator can list another user's jobs")
            owner = caller.owner
        if parent_id or not (status or site):
            query = query.where(jobs.c.parent_id == parent_id)
        if status:
            if status.lower() not in _STATES:
                raise BadInput(unknown_name("status", status.capitalize(), (state.value for state in State)))
            query = query.where(jobs.c.state == _STATES[status.lower()].value)
        if site:
            # `0` follows `/`, so this range holds every CE of the site.
            query = query.where(
                (jobs.c.site == site) | ((jobs.c.site > f"{site}/") & (jobs.c.site < f"{site}0"))
            )
        for column, value in ((jobs.c.owner, owner), (jobs.c.job_group, group)):
            query = query.where(column == value) if value else query
        if before:
            query = query.where(jobs.c.id < before)

        def read(tx: Transaction) -> list[JobRecord]:
            if parent_id:
                require_job(tx, caller, parent_id)
            return job_records(tx, [Job.from_row(row) for row in tx.rows(query)])

        return self._db.read(read)

    def history(self, selection: Selection, after: int = 0) -> Page[HistoryRecord]:
        def read(tx: Transaction) -> Page[HistoryRecord]:
            page = _page_with_subjobs(tx, selection, after)
            items: list[HistoryRecord] = [
                {
                    "JobID": row.job_id,
                    "Attempt": row.attempt,
                    "Status": row.state,
                    "MinorStatus": row.minor_status,
                    "Source": row.source,
                    "Time": iso_time(row.time),
                }
                for row in tx.rows_in(_HISTORY, [job.id for job in page])
            ]
            return Page(items, next_page(page, _JOBS_A_PAGE))

        return self._db.read(read)

    def data(self, selection: Selection, after: int = 0) -> Page[DataRecord]:
        def read(tx: Transaction) -> Page[DataRecord]:
            page = _page_with_subjobs(tx, selection, after)
            return Page(
                data_records(tx, files_made_by(tx, [job.id for job in page])), next_page(page, _JOBS_A_PAGE)
            )

        return self._db.read(read)

    def parameters(self, selection: Selection, after: int = 0) -> Page[ParameterRecord]:
        def read(tx: Transaction) -> Page[ParameterRecord]:
            page = _page_with_subjobs(tx, selection, after)
            last = {row.job_id: row for row in tx.rows_in(_ATTEMPTS, [job.id for job in page])}
            items: list[ParameterRecord] = [
                {"JobID": job.id, "Parameters": _parameters(last[job.id]) if job.id in last else {}}
                for job in page
            ]
            return Page(items, next_page(page, _JOBS_A_PAGE))

        return self._db.read(read)


def _page_with_subjobs(tx: Transaction, selection: Selection, after: int) -> list[Job]:
    if not after:
        selection.check(tx)
    return selection.with_subjobs(selection.parents(tx)).page(tx, after, _JOBS_A_PAGE)


def _parameters(attempt: Any) -> dict[str, Any]:
    # In direct mode the pilot is the agent, whose node says nothing of the job's.
    text = attempt.node or (None if attempt.lease_seconds else attempt.pilot_node)
    node = msgspec.json.decode(text, type=Node) if text else None
    values = {
        "Attempt": attempt.number,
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
        "CPUConsumed": attempt.cpu_seconds,
        "ExecutionTime": attempt.wall_seconds,
        "PeakMemory": attempt.memory_mb,
    }
    return {name: value for name, value in values.items() if value is not None}
