"""Finds the jobs and uploads that could still add to a job's input, and those that failed to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import catalogue, history, jobs
from dirac_wms.db.tables.data_tables import claims, producers
from dirac_wms.services.common.steps import QUERY_COST, Read, Steps, at_once
from dirac_wms.services.data.output_names.claim_search import (
    IN_FORCE,
    ClaimKind,
    ClaimScan,
    of_producer,
    overlaps,
)
from dirac_wms.services.data.output_names.claims import superseded
from dirac_wms.services.data.output_names.outdated import replacements
from dirac_wms.services.data.output_names.producers import load_producers, merged_by, originals, states_of
from dirac_wms.services.data.pattern_sets import PatternSet
from dirac_wms.services.data.redone.outdated_jobs import redoers
from dirac_wms.services.data.replicas import files_named
from dirac_wms.services.jobdb.jobs import Job

_READABLE = IN_FORCE.where(
    of_producer(
        (producers.c.owner == sa.bindparam("owner")) | (producers.c.owner_group == sa.bindparam("group"))
    )
)
_OUTLINES = _READABLE.where(claims.c.kind == ClaimKind.OUTLINE.value)
_LISTED = ClaimScan(_READABLE)
_NAMED = _READABLE.where(claims.c.name.in_(KEYS))
_IS_EARLIER, _REPLACES = claims.c.root_id < sa.bindparam("root"), of_producer(producers.c.replaces)
_REWRITING = _NAMED.where(_IS_EARLIER, _REPLACES | sa.exists().where(catalogue.c.name == claims.c.name))
_IS_NEAR = claims.c.start.between(sa.bindparam("low"), sa.bindparam("high"))
_REPLACING_MATCHES = sa.union_all(
    _OUTLINES.where(_IS_EARLIER, _REPLACES),
    _READABLE.where(claims.c.kind == ClaimKind.GLOB.value, _IS_NEAR, _IS_EARLIER, _REPLACES),
)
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
    replaces: bool = False  # known only once it has ended

    @property
    def has_ended(self) -> bool:
        return self.state in FINAL


@dataclass(frozen=True, slots=True)
class Suppliers:
    """Of one job's input, as one transaction sees them."""

    tx: Transaction
    job: Job

    def of_names(self, names: Sequence[str]) -> list[Supplier]:
        return self.judged(self.tx.rows_in(_NAMED, names, **self._reader))

    def replacing(self, names: Sequence[str]) -> list[Supplier]:
        """Jobs of earlier submissions that are to replace these files, by ReplaceOutput or by a rerun."""
        if not names:
            return []
        values = {"root": self.job.root_id, **self._reader}
        rows = self.tx.rows_in(_REWRITING, names, **values)
        low = min(map(logical_names.folder, names))
        if near := self.tx.rows(_REPLACING_MATCHES, low=low, high=max(names), **values):
            results = [name for name, file in files_named(self.tx, names).items() if file.job_id]
            rows += (row for row, _ in at_once(overlaps(at_once(PatternSet.of(results)), near)))
        return self.judged(rows)

    def unreplaced(self, names: Sequence[str]) -> list[Supplier]:
        """Jobs that have ended without replacing these files, each under the name of such a file."""
        redone = (
            Supplier(n, root_id, name, state, True)
            for name, (n, root_id, state) in redoers(self.tx, names).items()
        )
        return [each for each in (*self.judged(replacements(self.tx, names)), *redone) if each.has_ended]

    def has_left_old_result(self, ended: Supplier) -> bool:
        """Whether what this job was to replace still stands in its gap."""
        producer = load_producers(self.tx, [ended.root_id]).get(ended.root_id)
        named = files_named(self.tx, [ended.name])
        return bool(named or (producer and superseded(self.tx, producer, ended.job_id)))

    @property
    def _reader(self) -> dict[str, str]:
        return {"owner": self.job.owner, "group": self.job.owner_group}

    def judged(self, rows: Sequence[Any]) -> list[Supplier]:
        """Without those that have succeeded, or whose end leaves no gap."""
        stale = files_named(self.tx, (row.name for row in rows if row.kind == ClaimKind.STALE))
        rows = [row for row in rows if row.kind != ClaimKind.STALE or row.name in stale]
        states = states_of(self.tx, rows)
        found = [Supplier(row.job_id, row.root_id, row.name, states[row.job_id]) for row in rows]
        ended = [each for each in found if each.state in (State.FAILED, State.KILLED)]
        known = load_producers(self.tx, (each.root_id for each in ended))
        with_results = {root_id for root_id, producer in known.items() if producer.wrote}
        killed = (root_id for root_id in known.keys() - with_results if states[root_id] is State.KILLED)
        withdrawn = set(filter(self._ended_before, killed))
        ended = [each for each in ended if each.root_id in known and each.root_id not in withdrawn]
        # Where another file has the name there is no gap, unless that is the file that was to be replaced.
        filled = files_named(self.tx, (each.name for each in ended))
        writers = originals(self.tx, (file.job_id for file in filled.values()))
        merged = {name: writers[file.job_id] for name, file in filled.items()}
        merges = merged_by(self.tx, merged.values())
        gaps = [
            each._replace(replaces=known[each.root_id].replaces)
            for each in ended
            if known[each.root_id].replaces
            or each.name not in filled
            or (merged[each.name] == each.job_id and each.job_id in merges)
        ]
        # For a subjob that was never made, it is the parent that can be rescheduled.
        made = {row.id for row in self.tx.rows_in(_MADE, [each.job_id for each in gaps])}
        gaps = [each if each.job_id in made else each._replace(job_id=each.root_id) for each in gaps]
        return gaps + [each for each in found if not each.has_ended]

    def _ended_before(self, root_id: int) -> bool:
        """Before this job was submitted, whose owner then can't have counted on it."""
        submitted, ended = self.tx.row(_STEPS, job=self.job.root_id)[0], self.tx.row(_STEPS, job=root_id)[1]
        return not submitted or not ended or ended < submitted


def scan_suppliers(
    read: Read, job: Job, patterns: PatternSet, visit: Callable[[Supplier, list[str]], object]
) -> Steps[None]:
    """Gives `visit` each supplier with the patterns that it bears on, until that returns true."""
    if not patterns.ranges:
        return
    reader = {"owner": job.owner, "group": job.owner_group}

    def judge(found: list[tuple[Any, list[str]]]) -> bool:
        bearing = {row.name: matching for row, matching in found}
        suppliers = read(lambda tx: Suppliers(tx, job).judged([row for row, _ in found]))
        return any(visit(each, bearing[each.name]) for each in suppliers)

    # First, since an outline goes only when all of its names are there.
    outlines = read(lambda tx: tx.rows(_OUTLINES, **reader))
    yield QUERY_COST + len(outlines)
    found = yield from overlaps(patterns, outlines)
    if not (found and judge(found)):
        yield from _LISTED.run(read, patterns, judge, **reader)
