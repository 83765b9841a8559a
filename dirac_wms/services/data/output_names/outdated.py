"""Finds the files that stand only because the jobs which were to replace them haven't succeeded."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import catalogue
from dirac_wms.db.tables.data_tables import claims, producers
from dirac_wms.services.common.steps import Read, Steps, read_chunks
from dirac_wms.services.data.file_search import scan_files
from dirac_wms.services.data.output_names.claim_search import IN_FORCE, ClaimKind, glob_starts, of_producer
from dirac_wms.services.data.output_names.coverage import covers_of, overlapping, results_of
from dirac_wms.services.data.output_names.producers import load_producers, originals, states_of
from dirac_wms.services.data.pattern_sets import PatternSet
from dirac_wms.services.data.redone.outdated_jobs import any_outdated, redoers
from dirac_wms.services.data.replicas import DataFile, files_named

_REPLACING = IN_FORCE.where(of_producer(producers.c.replaces))
_NAMED = _REPLACING.where(claims.c.name.in_(KEYS))
_GLOBS = _REPLACING.where(claims.c.kind == ClaimKind.GLOB.value, claims.c.start.in_(KEYS))
_OF_JOBS = _REPLACING.where(claims.c.job_id.in_(KEYS))
_FIRST_MAKER = sa.select(sa.func.min(catalogue.c.job_id)).where(
    catalogue.c.name.in_(KEYS), catalogue.c.job_id != 0
)
_ANY_SINCE = (
    sa.select(producers.c.job_id)
    .where(producers.c.job_id > _FIRST_MAKER.scalar_subquery(), producers.c.replaces)
    .where(sa.exists().where(claims.c.root_id == producers.c.job_id))
    .limit(1)
)


class Replacement(NamedTuple):
    """A job with ReplaceOutput, and a file that goes when it succeeds. It can stand for a claim's row."""

    job_id: int
    root_id: int
    name: str
    kind: str = ClaimKind.NAME


def replacements(tx: Transaction, names: Sequence[str]) -> list[Replacement]:
    """The converse of `claims.superseded`. As a rule there are none, which two queries show."""
    found = [Replacement(row.job_id, row.root_id, row.name) for row in tx.rows_in(_NAMED, names)]
    if not (found or tx.rows_in(_ANY_SINCE, names)):
        return []
    files = files_named(tx, names)
    results = {name: file for name, file in files.items() if file.job_id}
    found += (*_by_glob(tx, results), *_by_cover(tx, results))
    makers = load_producers(tx, (each.root_id for each in found))
    first = originals(tx, (file.job_id for file in files.values()))
    return [
        each
        for each in dict.fromkeys(found)
        if (file := files.get(each.name))
        and (maker := makers.get(each.root_id))
        and file.owner == maker.owner
        and not maker.has(first[file.job_id])
    ]


def outdated(tx: Transaction, names: Sequence[str]) -> dict[str, int]:
    """For each that is, the job which was to replace it.

    An old result is whole, and is still the result, until the new work has written a file or has failed.
    That of a job which is redone in place is outdated at once.
    """
    redone = {name: each.job_id for name, each in redoers(tx, names).items()}
    if not (found := replacements(tx, names)):
        return redone
    states, makers = states_of(tx, found), load_producers(tx, (each.root_id for each in found))
    return redone | {
        each.name: each.job_id if states[each.job_id] is State.FAILED else each.root_id
        for each in sorted(found)
        if states[each.job_id] is not State.OUTPUTREADY
        and each.root_id in makers
        and (
            makers[each.root_id].wrote
            or (states[each.job_id] is State.FAILED and states[each.root_id] is not State.KILLED)
        )
    }


def outdated_among(read: Read, files: PatternSet, which: sa.ColumnElement[bool]) -> Steps[dict[str, int]]:
    """As `outdated`. It looks at no file unless some job has yet to replace one."""
    names = list(files.names)
    if read(lambda tx: tx.rows(_REPLACING.limit(1)) or any_outdated(tx)):
        yield from scan_files(read, files, which, lambda row, _: names.append(row.name))
    return dict((yield from read_chunks(read, lambda tx, some: list(outdated(tx, some).items()), names)))


def _by_glob(tx: Transaction, results: Mapping[str, DataFile]) -> Iterator[Replacement]:
    near = defaultdict(list)
    for name in results:
        for start in glob_starts(name):
            near[start].append(name)
    for row in tx.rows_in(_GLOBS, list(near)):
        matched = (name for name in near[row.start] if logical_names.matches(row.name, name))
        yield from (Replacement(row.job_id, row.root_id, name) for name in matched)


def _by_cover(tx: Transaction, results: Mapping[str, DataFile]) -> Iterator[Replacement]:
    """Results for the same events, files or parameter. One job stands for its siblings in the same state."""
    old = {file.job_id for file in results.values()}
    rivals = {row.job_id for row in overlapping(tx, 0, covers_of(tx, sorted(old)))}
    rows = tx.rows_in(_OF_JOBS, sorted(rivals))
    states, alike = states_of(tx, rows), defaultdict[Any, set[int]](set)
    for row in rows:
        alike[row.root_id, states[row.job_id]].add(row.job_id)
    for (root_id, _), job_ids in alike.items():
        covering = overlapping(tx, root_id, covers_of(tx, sorted(job_ids)))
        for files in results_of(tx, [row for row in covering if row.job_id in old]).values():
            yield from (Replacement(min(job_ids), root_id, f.name) for f in files if f.name in results)
