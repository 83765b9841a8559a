"""The files of a job that is being redone stay in the catalogue, but are outdated until it succeeds."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core.states import FINAL, State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import catalogue, lineage
from dirac_wms.db.tables.data_tables import producers
from dirac_wms.db.tables.redo_tables import outdated_jobs
from dirac_wms.services.common.steps import Steps, read_chunks
from dirac_wms.services.data.file_search import ANY_FILE, scan_files
from dirac_wms.services.data.output_names.producers import states_of
from dirac_wms.services.data.pattern_sets import PatternSet
from dirac_wms.services.data.replicas import files_named
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb

EVERYBODY = ""

_THESE = outdated_jobs.c.job_id.in_(KEYS)
_SCOPES = sa.select(outdated_jobs.c.job_id, outdated_jobs.c.scope).where(_THESE)
_ANY = sa.select(outdated_jobs.c.job_id).limit(1)
# A file that `remake` brought back is the result of the job that was repeated.
_REPEATED = (
    sa.select(producers.c.repeats).where(producers.c.job_id == catalogue.c.job_id).correlate(catalogue)
)
_MAKER = sa.func.coalesce(_REPEATED.scalar_subquery(), catalogue.c.job_id).label("job_id")
_MAKERS = sa.select(catalogue.c.name, _MAKER).where(catalogue.c.name.in_(KEYS), catalogue.c.job_id != 0)
_FORMER_MAKERS = (
    sa.select(lineage.c.name, lineage.c.job_id)
    .join_from(lineage, outdated_jobs, outdated_jobs.c.job_id == lineage.c.job_id)
    .where(lineage.c.name.in_(KEYS), lineage.c.direction == "made", outdated_jobs.c.may_add)
)
_MEMBERS = sa.select(outdated_jobs.c.job_id, outdated_jobs.c.root_id).where(_THESE)


class Redoer(NamedTuple):
    """The job that is to make a file again."""

    job_id: int
    root_id: int
    state: State

    @property
    def has_ended(self) -> bool:
        return self.state in FINAL


def any_outdated(tx: Transaction) -> bool:
    return bool(tx.row(_ANY))


def redoers(tx: Transaction, names: Sequence[str]) -> dict[str, Redoer]:
    """For those of the files that are outdated. As a rule there are none, which one query shows."""
    return _among(tx, _MAKERS, names)


def former_makers(tx: Transaction, gone: Sequence[str]) -> dict[str, Redoer]:
    """For names with no file, which a job that is being redone has written before, and so may again."""
    return _among(tx, _FORMER_MAKERS, gone)


def _among(tx: Transaction, query: sa.Select[Any], names: Sequence[str]) -> dict[str, Redoer]:
    if not (names and any_outdated(tx)):
        return {}
    makers = dict(tx.rows_in(query, names))
    rows = tx.rows_in(_MEMBERS, list(set(makers.values())))
    states = states_of(tx, rows)
    found = {row.job_id: Redoer(row.job_id, row.root_id, states[row.job_id]) for row in rows}
    return {name: found[job_id] for name, job_id in sorted(makers.items()) if job_id in found}


def scopes(tx: Transaction, job_ids: Sequence[int]) -> Mapping[int, str]:
    """For those that are being redone, whose later jobs were sent back with them."""
    return dict(tx.rows_in(_SCOPES, job_ids))


def may_add(tx: Transaction, job_id: int) -> bool:
    return bool(tx.scalar(sa.select(outdated_jobs.c.may_add).where(_THESE), keys=[job_id]))


def mark(tx: Transaction, jobs: Sequence[Job], scope: str, adding: Container[int] = ()) -> None:
    """`adding` has those that had a result, and may write a name which has no file now."""
    # Nobody can have read their files since an earlier redo, so the wider scope holds.
    earlier = scopes(tx, [job.id for job in jobs])
    rows = [
        {
            "job_id": job.id,
            "root_id": job.root_id,
            "scope": EVERYBODY if earlier.get(job.id) == EVERYBODY else scope,
            "may_add": job.id in adding,
        }
        for job in jobs
    ]
    clear(tx, earlier)
    tx.insert(outdated_jobs, rows)


def clear(tx: Transaction, job_ids: Iterable[int]) -> None:
    tx.change_in(outdated_jobs.delete().where(_THESE), list(job_ids))


def let_stand(db: JobDb, owner: str | None, pattern: str) -> Steps[int]:
    """Makes this owner's files current again where their redo has failed. Returns how many matched."""
    if not db.read(any_outdated):
        return 0
    files, names = (yield from PatternSet.of([pattern])), list[str]()
    which = ANY_FILE if owner is None else catalogue.c.owner == owner
    yield from scan_files(db.read, files, which, lambda row, _: names.append(row.name))

    def keep(tx: Transaction, some: Sequence[str]) -> list[str]:
        own = [name for name, file in files_named(tx, some).items() if owner in (None, file.owner)]
        ended = {name: each.job_id for name, each in redoers(tx, own).items() if each.has_ended}
        clear(tx, set(ended.values()))
        return list(ended)

    return len((yield from read_chunks(db.write, keep, [*files.names, *names])))
