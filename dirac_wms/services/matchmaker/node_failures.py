"""Decides from the failures on a node whether the node or the jobs are at fault."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput
from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import attempts, jobs, pilots
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.matching.resources import PilotState, resource

_WITNESSES = 200
# How far from a lone job's id to search for similar jobs.
_NEIGHBOURS = 2000
# A job that still runs counts as doing well once it has outlived the failures by far.
_OUTLIVES_TIMES = 10
_OUTLIVES_SECONDS = 60

_NEAR = jobs.c.id.between(sa.bindparam("first"), sa.bindparam("last"))
_KIN = sa.and_(_NEAR, jobs.c.parent_id == sa.bindparam("parent"), jobs.c.owner == sa.bindparam("whose"))
_SUCCEEDED = (
    sa.select(jobs)
    .where(jobs.c.state == State.OUTPUTREADY.value, jobs.c.queue_id == 0, _KIN)
    .order_by(jobs.c.id.desc())
    .limit(_WITNESSES)
)
_RUNNING = sa.select(jobs).where(jobs.c.state == State.RUNNING.value, _KIN).limit(_WITNESSES)
_WHERE = (
    sa.select(
        attempts.c.job_id,
        attempts.c.started_at,
        attempts.c.closed_at,
        pilots.c.site,
        pilots.c.shape,
        pilots.c.node,
    )
    .join(pilots, pilots.c.id == attempts.c.pilot_id)
    .where(
        attempts.c.job_id.in_(KEYS),
        attempts.c.closed_at.is_(None) | (attempts.c.outcome == Outcome.SUCCEEDED.value),
    )
)
_BUSY_SINCE = (
    sa.select(pilots.c.site, pilots.c.shape, pilots.c.node)
    .where(pilots.c.state == PilotState.RUNNING.value, pilots.c.site == sa.bindparam("at"))
    .where(
        sa.exists().where(attempts.c.holder_id == pilots.c.id, attempts.c.started_at < sa.bindparam("since"))
    )
)


class NodeFailures:
    """For one pass. Jobs are alike if they are siblings, or lone jobs of one owner with one Executable."""

    def __init__(self, db: JobDb, descriptions: Descriptions, failing_nodes: set[str]) -> None:
        self._db = db
        self._descriptions = descriptions
        self._failing_nodes = failing_nodes

    def against(self, node: str, strikes: Sequence[Any]) -> list[Any]:
        """The strikes, one for each job, where similar jobs have since done well on a sound node.

        None counts while a job that the node started before them still runs.
        """
        if not strikes:
            return []
        since = strikes[0].time
        busy = self._db.read(lambda tx: tx.rows(_BUSY_SINCE, at=node.partition("/")[0], since=since))
        if any(resource(*row).node == node for row in busy):
            return []
        by_job = {strike.job_id: strike for strike in strikes}
        families = defaultdict(list)
        for job in map(Job.from_row, self._db.read(lambda tx: tx.rows_in(SELECT_JOBS, list(by_job)))):
            families[self._kind(job)].append(job)
        proven = []
        for kind, family in families.items():
            longest = max(by_job[job.id].seconds for job in family)
            patience = max(_OUTLIVES_SECONDS, _OUTLIVES_TIMES * longest)
            witnesses = self._db.read(lambda tx: self._witnesses(tx, family[0], since, patience))  # noqa: B023
            if any(self._kind(witness) == kind for witness in witnesses):
                proven += [by_job[job.id] for job in family]
        return proven

    def _kind(self, job: Job) -> object:
        if job.parent_id:
            return job.parent_id, job.kind
        try:
            return job.owner, self._descriptions.payload(job).executable
        except (BadInput, LookupError):
            return job.id

    def _witnesses(self, tx: Transaction, job: Job, since: float, patience: float) -> list[Job]:
        parent = load_progress(tx, [job.parent_id]).get(job.parent_id)
        first, last = (
            (parent.first_id, parent.last_id) if parent else (job.id - _NEIGHBOURS, job.id + _NEIGHBOURS)
        )
        near = {"first": first, "last": last, "parent": job.parent_id, "whose": job.owner}
        kin = {
            row.id: Job.from_row(row) for query in (_SUCCEEDED, _RUNNING) for row in tx.rows(query, **near)
        }
        return [
            kin[row.job_id]
            for row in tx.rows_in(_WHERE, list(kin))
            if (row.closed_at >= since if row.closed_at else tx.now - (row.started_at or tx.now) > patience)
            and resource(*row[3:]).node not in self._failing_nodes
        ]
