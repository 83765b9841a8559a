"""Resolves the patterns in InputData, once nothing can add to them any more."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput, TooLarge
from dirac_wms.core.states import State
from dirac_wms.db.archive_tables import dependencies
from dirac_wms.db.database import KEYS, Database, Transaction
from dirac_wms.services.data import pins
from dirac_wms.services.data.cycles import Cycles
from dirac_wms.services.data.doubles import require_once
from dirac_wms.services.data.listing import OutputLister, namer_of
from dirac_wms.services.data.naming import Producer
from dirac_wms.services.data.producers import load_producers
from dirac_wms.services.data.suppliers import Supplier, Suppliers
from dirac_wms.services.data.uploads import LOST_UPLOAD, lost_upload, upload_subject, uploads_under_way
from dirac_wms.services.descriptions import Descriptions, Submission
from dirac_wms.services.jobs import Job
from dirac_wms.services.ledger import JobDb, job_subject
from dirac_wms.services.replicas import matching_rows

# How many suppliers one look takes in. A subjob may have a million siblings that wait for the same ones.
_WATCHED, _WATCHED_BY_A_SUBJOB = 200, 2
_SCANS = 4
_IS_NEEDED = sa.select(dependencies.c.job_id).where(dependencies.c.needed_id.in_(KEYS)).limit(1)


class Obstacle(NamedTuple):
    """Ready if the job must wait, or Failed. A change of one of the subjects calls for another look."""

    state: State
    reason: str
    subjects: Sequence[str] = ()
    pattern: str = ""  # if it has no file and no supplier
    wakes: Sequence[str] = ()  # the subjects to signal as the job fails


class Resolution(NamedTuple):
    obstacle: Obstacle | None
    names: Sequence[str] = ()
    version: int = 0  # of the catalogue, for a pin


@dataclass(frozen=True)
class _Reader:
    """The job whose input it is. For a split by files that is the parent."""

    job: Job
    submission: Submission
    written: Sequence[str]

    @cached_property
    def patterns(self) -> list[str]:
        return list(filter(logical_names.is_pattern, self.written))

    @cached_property
    def names(self) -> list[str]:
        return [name for name in self.written if not logical_names.is_pattern(name)]

    @cached_property
    def outputs(self) -> list[str]:
        job, namer = self.job, namer_of(self.job, self.submission)
        if job.is_parent:
            return namer.outlines
        return namer.names(job.id, job.position, self.submission.description.payload(job.position, job.id))

    def shuns_siblings(self, pattern: str) -> bool:
        """Subjobs that each write what their pattern matches would otherwise read each other by chance."""
        is_node = bool(self.submission.description.node_names)
        return not is_node and any(logical_names.overlap(pattern, name) for name in self.outputs)


class Patterns:
    """Call these outside any transaction. `written` has clean names and patterns."""

    def __init__(
        self, db: JobDb, archive: Database, descriptions: Descriptions, lister: OutputLister
    ) -> None:
        self._db = db
        self._archive = archive
        self._descriptions = descriptions
        self.lister = lister

    def resolve(self, job: Job, submission: Submission, written: Sequence[str], limit: int) -> Resolution:
        """The files, each once. Raises BadInput if they would give a wrong result.

        No transaction sees one moment on MySQL. So it scans until two scans agree, with no supplier between.
        """
        reader, earlier = _Reader(job, submission, written), None
        for _ in range(_SCANS):
            if obstacle := self._obstacle(reader):
                return Resolution(obstacle)
            version = self._db.read(pins.present_version)
            found, unmatched = self._db.read(lambda tx: _scan(tx, self._archive, reader, limit))
            if (found, unmatched) == earlier:
                return (
                    Resolution(_no_match(reader, unmatched))
                    if unmatched
                    else Resolution(None, list(found), version)
                )
            earlier = found, unmatched
        folders = sorted({_fixed_folder(pattern) for pattern in reader.patterns})
        return Resolution(Obstacle(State.READY, "Waiting for its input files to stop changing", folders))

    def obstacle(self, job: Job, submission: Submission, written: Sequence[str]) -> Obstacle | None:
        """What is still to be added to these, or replaced among them."""
        return self._obstacle(_Reader(job, submission, written))

    def is_hopeless(self, job: Job, pattern: str) -> bool:
        """Whether it has no file, and no job or upload was to bring one."""
        self.lister.catch_up()

        def look(tx: Transaction) -> bool:
            reader = job.owner, job.owner_group
            if any(True for _ in matching_rows(tx, pattern, reader)) or uploads_under_way(
                tx, reader, [pattern]
            ):
                return False
            # A supplier that ends between two queries has left its files.
            return not any(Suppliers(tx, job).of_pattern(pattern)) and not any(
                matching_rows(tx, pattern, reader)
            )

        return self._db.read(look)

    def _obstacle(self, reader: _Reader) -> Obstacle | None:
        self.lister.catch_up()
        job, cycles = reader.job, Cycles(self._db, self._descriptions, reader.job)
        if obstacle := self._db.read(lambda tx: _upload_obstacle(tx, reader)):
            return obstacle
        if blocked := cycles.blocked_input(reader.names):
            reason = (
                f"Its input {blocked.name} can never come: job {blocked.job_id}, which is to write it, "
                "waits for this job. Break the cycle in the JDL, or put the file and reschedule"
            )
            return Obstacle(State.FAILED, reason, wakes=cycles.missing_names)
        passed: set[int] = set()
        most = _WATCHED_BY_A_SUBJOB if job.parent_id else _WATCHED
        while True:
            found = self._db.read(lambda tx: list(islice(_suppliers(tx, reader, passed), most)))
            is_awaited = bool(found) and self._db.read(lambda tx: _may_be_awaited(tx, job))
            passed.update(each.job_id for _, each in found if is_awaited and cycles.waits_for_this_job(each))
            awaited = [(pattern, each) for pattern, each in found if each.job_id not in passed]
            if awaited:
                return _supplier_obstacle(awaited)
            if len(found) < most:
                return None


def _upload_obstacle(tx: Transaction, reader: _Reader) -> Obstacle | None:
    job, patterns = reader.job, reader.patterns
    if not patterns:
        return None
    # In this order, an upload that is lost between the two queries is seen by the first.
    under_way = uploads_under_way(tx, (job.owner, job.owner_group), patterns)
    if not reader.submission.description.allows_partial_input and (lost := lost_upload(tx, job, patterns)):
        return Obstacle(
            State.FAILED,
            f"Its input is incomplete: {lost.owner}'s upload to {lost.target} {LOST_UPLOAD}. "
            "Put the files again and reschedule it, or just reschedule it to go on with what is there",
        )
    for upload in under_way:
        reason = f"Waiting for {upload.owner}'s upload to {upload.target}"
        return Obstacle(State.READY, reason, [upload_subject(each.id) for each in under_way])
    return None


def _may_be_awaited(tx: Transaction, job: Job) -> bool:
    return bool(load_producers(tx, [job.root_id]) or tx.rows_in(_IS_NEEDED, [job.id, job.root_id]))


def _suppliers(tx: Transaction, reader: _Reader, passed: set[int]) -> Iterator[tuple[str, Supplier]]:
    """Each with the pattern or the name that it bears on."""
    job, description, suppliers = reader.job, reader.submission.description, Suppliers(tx, reader.job)
    # Who depends on a campaign takes it with the gaps that its MinSuccessFraction allows.
    accepted = set(description.depends_on)

    def counts(each: Supplier) -> bool:
        is_excused = description.allows_partial_input or each.root_id in accepted
        is_own = each.job_id in (job.id, job.root_id)
        return not (is_own or each.job_id in passed or (each.has_ended and is_excused))

    yield from ((each.name, each) for each in suppliers.replacing(reader.names) if counts(each))
    for pattern in reader.patterns:
        shunned = job.root_id if job.is_parent or reader.shuns_siblings(pattern) else 0
        yield from (
            (pattern, each)
            for each in suppliers.of_pattern(pattern)
            if each.root_id != shunned and counts(each)
        )


def _supplier_obstacle(awaited: Sequence[tuple[str, Supplier]]) -> Obstacle:
    # Of several jobs that left the same gap, the latest is the one to reschedule.
    for pattern, each in sorted(awaited, key=lambda pair: -pair[1].root_id):
        if each.has_ended:
            how = "was killed" if each.state is State.KILLED else "failed"
            reason = (
                f"Its input {pattern} is incomplete: job {each.job_id} {how} without writing {each.name}. "
                "Reschedule that job, submit its part anew, give the file up with `data rm`, "
                "or set AllowPartialInput = true"
            )
            return Obstacle(State.FAILED, reason, [job_subject(each.job_id)])
    pattern, first = awaited[0]
    ids = sorted({job_id for _, each in awaited for job_id in each[:2]})
    does = "may still add to" if logical_names.is_pattern(pattern) else "will replace"
    return Obstacle(
        State.READY, f"Waiting for job {first.root_id}, which {does} {pattern}", [*map(job_subject, ids)]
    )


def _fixed_folder(pattern: str) -> str:
    return logical_names.folder(logical_names.fixed_start(pattern))


def _no_match(reader: _Reader, pattern: str) -> Obstacle:
    if reader.submission.stored.edition == 1:
        # It was accepted as a job that waits.
        reason = f"Waiting for an input file that matches {pattern}"
        return Obstacle(State.READY, reason, [_fixed_folder(pattern)], pattern)
    return Obstacle(
        State.FAILED, f"No file matches its input {pattern}, and no job or upload will add one", (), pattern
    )


def _scan(tx: Transaction, archive: Database, reader: _Reader, limit: int) -> tuple[dict[str, int], str]:
    """The files' ids by name, and the first pattern with no match."""
    job, found = reader.job, {}
    own = load_producers(tx, [job.root_id]).get(job.root_id)
    for item in reader.written:
        if not logical_names.is_pattern(item):
            found[item] = 0
            continue
        matched = matching_rows(tx, item, (job.owner, job.owner_group))
        rows = _without_own_output(reader, own, item, list(islice(matched, limit + 1)), limit)
        if not rows:
            return {}, item
        require_once(tx, archive, item, rows)
        found |= {row.name: row.id for row in rows}
        if len(found) > limit:
            break
    if len(found) > limit:
        raise _too_many(limit)
    return found, ""


def _too_many(limit: int) -> TooLarge:
    return TooLarge(f"InputData stands for more than {limit:,} files")


def _without_own_output(
    reader: _Reader, own: Producer | None, pattern: str, rows: list[Any], limit: int
) -> list[Any]:
    """Nor the earlier result that the job is to replace, which would count twice."""
    if len(rows) > limit:
        raise _too_many(limit)
    job, description = reader.job, reader.submission.description
    is_campaign = description.kind != "job" and not description.node_names
    if own and reader.shuns_siblings(pattern):
        rows = [row for row in rows if not own.has(row.job_id)]
    rows = [row for row in rows if row.job_id != job.id]
    if not description.replaces_output:
        return rows
    # In a campaign, or with a glob, it can't be told here which of them will go.
    doubtful = namer_of(job, reader.submission).outlines if is_campaign else reader.outputs
    for output in (name for name in doubtful if is_campaign or logical_names.is_pattern(name)):
        for row in (row for row in rows if row.job_id and logical_names.matches(output, row.name)):
            raise BadInput(
                f"the input {pattern} matches {row.name}, which ReplaceOutput may replace: "
                "narrow the pattern, or write to another folder"
            )
    return [row for row in rows if not (row.job_id and row.name in reader.outputs)]
