"""Finds the jobs that have read a file or another job's output, in the Job DB and in the archive."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput
from dirac_wms.core.pacing import pace
from dirac_wms.core.states import FINAL, LEASED, State
from dirac_wms.db.counters import counter
from dirac_wms.db.database import KEYS, Transaction, chunks
from dirac_wms.db.tables import catalogue, lineage
from dirac_wms.services.common.steps import CHUNK, QUERY_COST, Read, at_once, read_chunks
from dirac_wms.services.data import replicas
from dirac_wms.services.data.lineage import WITHDRAWN
from dirac_wms.services.data.output_names import claims
from dirac_wms.services.data.output_names.coverage import covers_of, overlapping, results_of
from dirac_wms.services.data.output_names.naming import Batch
from dirac_wms.services.data.output_names.output_listing import namer_of
from dirac_wms.services.data.output_names.producers import load_producers, originals, with_remakes
from dirac_wms.services.data.pattern_sets import PatternSet
from dirac_wms.services.data.redone import withdrawal
from dirac_wms.services.data.replicas import DataFile
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.reader import JobReader
from dirac_wms.services.jobdb.samples import samples_of
from dirac_wms.services.optimizer.readiness import sandbox_names

_USES = sa.select(*lineage.c["job_id", "number", "name", "sha256"])
_IS_READ, _IS_MADE = lineage.c.direction.in_(["read", WITHDRAWN]), lineage.c.direction == "made"
_READS_OF_NAMES = _USES.where(lineage.c.name.in_(KEYS), _IS_READ)
_READS, _MADE = (_USES.where(lineage.c.job_id.in_(KEYS), way) for way in (_IS_READ, _IS_MADE))
_WRITERS = (
    sa.select(catalogue.c.job_id)
    .where(catalogue.c.job_id.between(sa.bindparam("first"), sa.bindparam("last")))
    .distinct()
    .order_by(catalogue.c.job_id)
    .limit(sa.bindparam("most"))
)
_WRITERS_A_PAGE = 200


class Change(StrEnum):
    """What has become of a file since a job read it."""

    REPLACED = "replaced"
    REMOVED = "removed"
    DESELECTED = "deselected"  # the job's InputDataQuery no longer takes it
    RESTORED = "restored"  # it was withdrawn from the job, and is back


class Reader(NamedTuple):
    job: Job
    # By name, the row of `lineage` from its last attempt that read the file. For one that was withdrawn
    # before any did, its number is 0.
    read: dict[str, Any]

    @property
    def stands(self) -> bool:
        """Whether it has ended or runs on what it read, or goes without that. Any other will read it anew."""
        job = self.job
        if job.state in FINAL or not self.read.keys().isdisjoint(job.learning.withdrawn):
            return True
        return job.state in LEASED and any(r.number == job.attempts for r in self.read.values())


@dataclass(frozen=True, slots=True)
class Readers:
    """Each read is short, and none may be made within a transaction."""

    reader: JobReader
    descriptions: Descriptions

    def jobs(self, job_ids: Iterable[int]) -> dict[int, Job]:
        """A family that has come back from the archive has an older copy there."""
        found: dict[int, Job] = {}
        wanted = sorted(set(job_ids))
        for read in (self.reader.live, self.reader.archived):
            rows = _rows(read, SELECT_JOBS, [job_id for job_id in wanted if job_id not in found])
            found |= {row.id: Job.from_row(row) for row in rows}
        return dict(sorted(found.items()))

    def has_archive(self) -> bool:
        return bool(self.reader.live(lambda tx: counter(tx, "archived_id")))

    def archived(self, job_ids: set[int]) -> set[int]:
        return job_ids - {row.id for row in _rows(self.reader.live, SELECT_JOBS, list(job_ids))}

    def files(self, names: Iterable[str]) -> dict[str, DataFile]:
        found: dict[str, DataFile] = {}
        for some in chunks(sorted(set(names)), CHUNK):
            found |= self.reader.live(partial(replicas.files_named, names=some))
            pace(QUERY_COST + len(some))
        return found

    def _lineage(self, query: sa.Select[Any], keys: Sequence[Any]) -> dict[int, list[Any]]:
        """By job. The archive has a family before the Job DB loses it, and keeps one that comes back."""
        rows = {*_rows(self.reader.live, query, keys)}
        if self.has_archive():
            rows.update(_rows(self.reader.archived, query, keys))
        by_job = defaultdict(list)
        for row in sorted(rows):
            by_job[row.job_id].append(row)
        return by_job

    def of_files(self, names: Iterable[str]) -> Iterator[list[Reader]]:
        """In chunks. A remake is left out, since the job that it repeats stands for it."""
        by_job = self._lineage(_READS_OF_NAMES, sorted(set(names)))
        for some in chunks(list(by_job), CHUNK):
            found = self.jobs(some).values()
            yield [
                _reader(job, by_job[job.id])
                for job in found
                if not self.descriptions.get(job.root_id).stored.remake
            ]

    def inputs(self, jobs: Sequence[Job]) -> list[Reader]:
        by_job = self._lineage(_READS, [job.id for job in jobs])
        return [_reader(job, by_job[job.id]) for job in jobs if job.id in by_job]

    def made(self, jobs: Sequence[Job]) -> dict[int, list[Any]]:
        """By job, the rows of `lineage` for all that any of its attempts wrote, or a remake of one."""
        ids = [job.id for job in jobs]
        first = self.reader.live(lambda tx: originals(tx, with_remakes(tx, ids)))
        found = defaultdict[int, list[Any]](list)
        for job_id, rows in self._lineage(_MADE, list(first)).items():
            found[first[job_id]] += rows
        return dict(found)

    def of_results(self, made: dict[int, list[Any]]) -> Iterator[list[Reader]]:
        """Those that read what these jobs wrote. Another job's version of the same name doesn't count."""
        versions = {(row.name, row.sha256) for rows in made.values() for row in rows}
        for some in self.of_files(name for name, _ in versions):
            yield [
                each
                for each in some
                if any(not r.number or (n, r.sha256) in versions for n, r in each.read.items())
            ]

    def takers(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, range]]:
        """Each job with the ids of a merge, or of a later node, that takes its result, made or not."""
        extending = self._later_merges(jobs)
        for job in (job for job in jobs if job.parent_id):
            submission, first_id = self.descriptions.get(job.root_id), job.id - job.position
            for some in submission.awaiting(job.position):
                yield job, range(first_id + some.start, first_id + some.stop)
            above = submission.merge_tree.merges_above(job.position) if submission.description.count else ()
            merges = [first_id + position for position in islice(above, 1)]
            merges += extending.get(job.root_id, ()) if merges else ()
            yield from ((job, range(merge_id, merge_id + 1)) for merge_id in merges)

    def _later_merges(self, jobs: Sequence[Job]) -> dict[int, list[int]]:
        """By campaign, the final merges of those that extend its sample."""
        parts = self.reader.live(lambda tx: samples_of(tx, {job.parent_id for job in jobs} - {0}))
        later = sorted({part for some in parts.values() for part in some[1:]})
        found = (
            self.reader.archived(partial(load_progress, parent_ids=later))
            if later and self.has_archive()
            else {}
        )
        found |= self.reader.live(partial(load_progress, parent_ids=later))
        last = {part: each.last_id for part, each in found.items() if each.merges}
        return {
            root_id: [last[n] for n in some if n > root_id and n in last] for root_id, some in parts.items()
        }

    def of_shared_input(self, jobs: Sequence[Job], compared: set[tuple[int, str]]) -> Iterator[list[Reader]]:
        """A redone job reads all its files as they now are. These siblings have read the same replaced ones.

        `compared` grows by each campaign and name, which a later call then leaves out.
        """
        pairs: set[tuple[int, str]] = set()
        for some in chunks([job for job in jobs if job.parent_id], CHUNK):
            found = self.inputs(some)
            files = self.files(name for each in found for name in each.read)
            for job, read in found:
                pairs.update(
                    (job.root_id, n) for n, r in read.items() if n in files and files[n].sha256 != r.sha256
                )
        pairs -= compared
        for found in self.of_files(name for _, name in pairs):
            shared = (
                Reader(j, {n: r for n, r in read.items() if (j.root_id, n) in pairs}) for j, read in found
            )
            yield [each for each in shared if each.read]
        compared |= pairs

    def changes(self, readers: Sequence[Reader]) -> dict[int, dict[str, Change]]:
        """By job, what has become of the files that it read, if anything."""
        files = self.files(name for each in readers for name in each.read)
        found = {}
        verdicts: dict[tuple[int, str], dict[str, bool]] = defaultdict(dict)
        for job, read in readers:
            submission, before = self.descriptions.get(job.root_id), set(job.learning.withdrawn)
            changes, refused = {}, set[str]()
            if query := withdrawal.query_of(job, submission):
                data = self.descriptions.listed_input(job) or ()
                known = verdicts[job.root_id, query.text]
                present = [name for name in data if name in read and name in files]
                unknown = [name for name in present if name not in known]
                known |= dict.fromkeys(unknown, True)
                known |= dict.fromkeys(
                    at_once(withdrawal.deselected(self.reader.live, job, query, unknown)), False
                )
                refused = {name for name in present if not known[name]}
            for name, row in read.items():
                if name not in files or name in refused:
                    if name not in before:
                        changes[name] = Change.DESELECTED if name in refused else Change.REMOVED
                elif name in before:
                    changes[name] = Change.RESTORED
                elif row.number and files[name].sha256 != row.sha256:
                    changes[name] = Change.REPLACED
            if changes:
                found[job.id] = changes
            pace(len(read))
        return found

    def stale(self, readers: Sequence[Reader]) -> list[tuple[Job, dict[str, Change], str]]:
        """Those whose results rest on a file that has changed, each with why it can't be redone, if so."""
        standing = [each for each in readers if each.stands and each.job.state is not State.KILLED]
        changes = self.changes(standing)
        jobs = [each.job for each in standing if each.job.id in changes]
        replaced = self.superseded(jobs)
        removed = {
            name for some in changes.values() for name, change in some.items() if change is Change.REMOVED
        }
        renamed = self.reader.live(lambda tx: replicas.superseded_among(tx, removed))
        named: dict[tuple[int, int], set[str]] = {}

        def hindrance(job: Job) -> str:
            for name in (name for name in changes[job.id] if name in removed):
                if name in renamed:
                    return f"{name} has made way for other files: submit the job again with ReplaceOutput"
                submission = self.descriptions.get(job.root_id)
                is_split = submission.part(job).kind == "files"
                key = (job.root_id, id(submission.part(job))) if is_split else (job.id, 0)
                if key not in named:
                    named[key] = set(withdrawal.written_input(job, submission)[0])
                if name in named[key] or name in sandbox_names(self.descriptions.payload(job)):
                    return f"its JDL names {name}, so it can't be redone without that file"
            return ""

        return [(job, changes[job.id], hindrance(job)) for job in jobs if job.id not in replaced]

    def superseded(self, jobs: Sequence[Job]) -> set[int]:
        """Those whose work a later submission has taken over. Redoing one would put its result back."""
        # An extension takes over the merged file of its sample, which is still made from all the parts.
        extending = self._later_merges(jobs)
        merge_ids = {job.id: (extending.get(job.root_id) or [self._final_merge(job)])[-1] for job in jobs}
        merges = self.jobs(filter(None, merge_ids.values()))
        members = list(({job.id: job for job in jobs} | merges).values())
        made, found = self.made(members), set[int]()
        for some in chunks(members, CHUNK):
            found |= self.reader.live(partial(_superseded, jobs=some, made=made))
        found -= {job.id for job in jobs if job.is_merge and extending.get(job.root_id)}
        return {job.id for job in jobs if job.id in found or merge_ids[job.id] in found}

    def _final_merge(self, job: Job) -> int:
        description = self.descriptions.get(job.root_id).description
        if not job.parent_id or not description.count:
            return 0
        merges = description.layout.block(job.position).merges
        return job.id - job.position + merges[-1] if merges else 0

    def outputs(self, job: Job) -> Batch:
        """The names and globs that it is to write, and what it covers."""
        batch, submission = Batch(), self.descriptions.get(job.root_id)
        try:
            if not submission.stored.remake and (payload := self.descriptions.payload(job)).output_data:
                namer_of(job, submission).add_job(batch, job.id, job.position, payload)
        except BadInput:
            return Batch()  # the Optimizer fails it, and says why
        return batch

    def expecting(
        self, jobs: Sequence[Job], known: dict[int, list[tuple[Job, DataFile]]]
    ) -> Iterator[tuple[Job, DataFile, int]]:
        """Jobs whose patterns would take what these may write, although they have written nothing so far.

        Each comes with a file that it read of the same campaign, and with that campaign. `known` keeps each
        campaign's later jobs for the next call.
        """
        by_root = defaultdict[int, list[str]](list)
        for job in jobs:
            by_root[job.root_id] += (name for _, name in self.outputs(job).names if job.parent_id)
        for root_id, names in (pair for pair in by_root.items() if pair[1]):
            if root_id not in known:
                known[root_id] = self._later_jobs(root_id)
            outputs = at_once(PatternSet.of(names))
            for job, file in known[root_id]:
                written = withdrawal.written_input(job, self.descriptions.get(job.root_id))[0]
                if any(at_once(outputs.overlapping(p)) for p in filter(logical_names.is_pattern, written)):
                    yield job, file, root_id

    def _later_jobs(self, root_id: int) -> list[tuple[Job, DataFile]]:
        """Each with a result of this campaign that it read. One subjob of a split by files stands for all."""
        found: dict[tuple[int, int], tuple[Job, DataFile]] = {}
        after = 0
        while page := self.reader.live(partial(_next_results, root_id=root_id, after=after)):
            files, after = {file.name: file for file in page}, max(file.job_id for file in page)
            for job, read in (each for some in self.of_files(files) for each in some):
                part = self.descriptions.get(job.root_id).part(job)
                if job.root_id != root_id and job.state is not State.KILLED:
                    key = (job.root_id, id(part)) if part.kind == "files" else (job.id, 0)
                    found.setdefault(key, (job, files[min(read)]))
        return list(found.values())


def _next_results(tx: Transaction, root_id: int, after: int) -> list[DataFile]:
    """The files of a campaign's first few jobs after this one."""
    if not (producer := load_producers(tx, [root_id]).get(root_id)):
        return []
    first = max(producer.first_id, after + 1)
    rows = tx.rows(_WRITERS, first=first, last=producer.last_id, most=_WRITERS_A_PAGE)
    return replicas.files_made_by(tx, [row.job_id for row in rows])


def _rows(read: Read, query: sa.Select[Any], keys: Sequence[Any]) -> list[Any]:
    return at_once(read_chunks(read, lambda tx, some: tx.rows(query, keys=some), keys))


def _reader(job: Job, rows: Sequence[Any]) -> Reader:
    last = sorted(rows, key=lambda row: (row.number == job.attempts, row.number))
    return Reader(job, {row.name: row for row in last})


def _superseded(tx: Transaction, jobs: Sequence[Job], made: dict[int, list[Any]]) -> set[int]:
    pairs = [
        (job.id, row.name)
        for job in jobs
        if job.state is State.OUTPUTREADY and not job.learning.is_void
        for row in made.get(job.id, ())
        if (row.job_id, row.number) == (job.id, job.attempts)
    ]
    own = {name for _, name in pairs}
    files = replicas.files_named(tx, own)
    makers = originals(tx, (file.job_id for file in files.values()))
    gone = replicas.superseded_among(tx, own - files.keys())
    found = {n for n, name in pairs if name in gone or (name in files and makers[files[name].job_id] != n)}
    producers = load_producers(tx, (job.root_id for job in jobs))
    for root_id, producer in producers.items():
        family = [job for job in jobs if job.root_id == root_id]

        def is_covered(ids: list[int]) -> bool:
            rows = overlapping(tx, root_id, covers_of(tx, ids))  # noqa: B023
            first = originals(tx, (row.job_id for row in rows))
            later = [r for r in rows if r.root_id > root_id and first[r.job_id] == r.job_id]  # noqa: B023
            return bool(results_of(tx, later))

        if is_covered([job.id for job in family]):
            found.update(job.id for job in family if is_covered([job.id]))
        found.update(j.id for j in family if j.state is State.FAILED and claims.successor(tx, producer, j.id))
    return found
