"""Finds the jobs and uploads that could still add to a job's input, and those that failed to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.data_tables import claims, producers
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import history, jobs
from dirac_wms.services.data.claims import IN_FORCE, Kind, glob_starts, of_producer
from dirac_wms.services.data.producers import load_producers, states_of
from dirac_wms.services.jobs import Job
from dirac_wms.services.replicas import files_named

_READABLE = IN_FORCE.where(
    of_producer(
        (producers.c.owner == sa.bindparam("owner")) | (producers.c.owner_group == sa.bindparam("group"))
    )
)
_OUTLINES = _READABLE.where(claims.c.kind == Kind.OUTLINE.value)
_GLOBS = _READABLE.where(claims.c.kind == Kind.GLOB.value, claims.c.start.in_(KEYS))
_NAME = sa.bindparam("last_name", type_=claims.c.name.type)
# From the end, since those jobs tend to finish last, and so waiting for them takes few looks.
_BELOW = (
    _READABLE.where(claims.c.name.between(sa.bindparam("start"), _NAME))
    .where((claims.c.name < _NAME) | (claims.c.job_id < sa.bindparam("last_job")))
    .order_by(claims.c.name.desc(), claims.c.job_id.desc())
    .limit(250)
)
_NAMED = _READABLE.where(claims.c.name.in_(KEYS))
_REPLACING = _NAMED.where(claims.c.root_id < sa.bindparam("root"), of_producer(producers.c.replaces))
_MADE = sa.select(jobs.c.id).where(jobs.c.id.in_(KEYS))
_STEPS = sa.select(sa.func.min(history.c.id), sa.func.max(history.c.id)).where(
    history.c.job_id == sa.bindparam("job")
)


class Supplier(NamedTuple):
    """A job that was to write `name`, and hasn't."""

    job_id: int
    root_id: int
    name: str
    state: State

    @property
    def has_ended(self) -> bool:
        return self.state in FINAL


@dataclass(frozen=True, slots=True)
class Suppliers:
    """Of one job's input, as one transaction sees them."""

    tx: Transaction
    job: Job

    def of_pattern(self, pattern: str) -> Iterator[Supplier]:
        start = logical_names.fixed_start(pattern)
        for rows in self._near(start):
            yield from self._judged([row for row in rows if logical_names.overlap(pattern, row.name)])

    def of_names(self, names: Sequence[str]) -> list[Supplier]:
        return self._judged(self.tx.rows_in(_NAMED, names, **self._reader))

    def replacing(self, names: Sequence[str]) -> list[Supplier]:
        """Earlier submissions with ReplaceOutput, before whose end old files lie among new ones."""
        return self._judged(self.tx.rows_in(_REPLACING, names, root=self.job.root_id, **self._reader))

    @property
    def _reader(self) -> dict[str, str]:
        return {"owner": self.job.owner, "group": self.job.owner_group}

    def _near(self, start: str) -> Iterator[Sequence[Any]]:
        tx = self.tx
        yield tx.rows(_OUTLINES, **self._reader)
        yield tx.rows_in(_GLOBS, glob_starts(start)[:-1], **self._reader)
        name, job_id = f"{start}\U0010ffff", 0
        while rows := tx.rows(_BELOW, start=start, last_name=name, last_job=job_id, **self._reader):
            yield rows
            name, job_id = rows[-1].name, rows[-1].job_id

    def _judged(self, rows: Sequence[Any]) -> list[Supplier]:
        """Without those that have succeeded, or whose end leaves no gap."""
        stale = files_named(self.tx, (row.name for row in rows if row.kind == Kind.STALE))
        rows = [row for row in rows if row.kind != Kind.STALE or row.name in stale]
        states = states_of(self.tx, rows)
        found = [Supplier(row.job_id, row.root_id, row.name, states[row.job_id]) for row in rows]
        ended = [each for each in found if each.state in (State.FAILED, State.KILLED)]
        known = load_producers(self.tx, (each.root_id for each in ended))
        with_results = {root_id for root_id, producer in known.items() if producer.wrote}
        killed = (root_id for root_id in known.keys() - with_results if states[root_id] is State.KILLED)
        withdrawn = set(filter(self._ended_before, killed))
        # Where another file has the name there is no gap, unless a replacement has stopped halfway.
        halfway = {root_id for root_id in with_results if known[root_id].replaces}
        filled = files_named(self.tx, (each.name for each in ended if each.root_id not in halfway))
        gaps = [
            each for each in ended if each.root_id in known.keys() - withdrawn and each.name not in filled
        ]
        # For a subjob that was never made, it is the parent that can be rescheduled.
        made = {row.id for row in self.tx.rows_in(_MADE, [each.job_id for each in gaps])}
        gaps = [each if each.job_id in made else each._replace(job_id=each.root_id) for each in gaps]
        return gaps + [each for each in found if not each.has_ended]

    def _ended_before(self, root_id: int) -> bool:
        """Before this job was submitted, whose owner then can't have counted on it."""
        submitted, ended = self.tx.row(_STEPS, job=self.job.root_id)[0], self.tx.row(_STEPS, job=root_id)[1]
        return not submitted or not ended or ended < submitted
