"""Brings a job's list of input files up to date with the redos that have changed them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.core.campaigns.progress import Phase
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables.data_tables import claims
from dirac_wms.db.tables.redo_tables import outdated_jobs as outdated_rows
from dirac_wms.db.tables.redo_tables import redo_jobs
from dirac_wms.services.common.steps import QUERY_COST, Steps, read_chunks
from dirac_wms.services.data.input_patterns import input_versions
from dirac_wms.services.data.input_patterns.patterns import Obstacle
from dirac_wms.services.data.input_patterns.pending_inputs import Suppliers
from dirac_wms.services.data.output_names.naming import SPLITS
from dirac_wms.services.data.output_names.producers import states_of
from dirac_wms.services.data.pattern_sets import PatternSet
from dirac_wms.services.data.redone import notes, outdated_jobs, withdrawal
from dirac_wms.services.data.redone.outdated_jobs import Redoer
from dirac_wms.services.data.replicas import DataFile, files_named
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, job_subject
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.submission import Submission

_HOLDERS = sa.select(redo_jobs.c.redo_id).where(redo_jobs.c.job_id == sa.bindparam("job"))
# What redone jobs have yet to write under names that may be new: globs, and names with no file.
_OPEN_NAMES = (
    sa.select(*claims.c["job_id", "root_id", "name"])
    .join_from(outdated_rows, claims, claims.c.job_id == outdated_rows.c.job_id)
    .where(outdated_rows.c.root_id.in_(KEYS), outdated_rows.c.may_add)
    .order_by(outdated_rows.c.job_id.desc())
    .limit(sa.bindparam("most"))
    .offset(sa.bindparam("skipped"))
)
_PAGE = 200
REDO_SUBJECT = "redo:"


def redo_subject(redo_id: int) -> str:
    """What is signalled as a redo lets its jobs go."""
    return f"{REDO_SUBJECT}{redo_id}"


def held_by_redo(tx: Transaction, job: Job) -> Obstacle | None:
    """No new result may appear while an old one that was made from the same input still counts."""
    subjects = [redo_subject(row.redo_id) for row in tx.rows(_HOLDERS, job=job.id)]
    return (
        Obstacle(State.READY, "Waiting for the later stages to be sent back", subjects) if subjects else None
    )


def outdated_obstacle(redoers: dict[str, Redoer]) -> Obstacle | None:
    for name, each in (pair for pair in redoers.items() if pair[1].has_ended):
        return _gap(name, each)
    if not redoers:
        return None
    name, last = max(redoers.items(), key=lambda pair: pair[1])
    # Any of them may fail first.
    subjects = sorted({job_subject(each.job_id) for each in redoers.values()})
    return Obstacle(State.READY, f"Waiting for job {last.job_id}, which is making {name} again", subjects)


def _gap(name: str, maker: Redoer) -> Obstacle:
    how = "was killed" if maker.state is State.KILLED else "failed"
    reason = (
        f"Its input is incomplete: job {maker.job_id} {how} without making {name} again. "
        "Reschedule that job, or keep the old result with `data rm --gaps`"
    )
    return Obstacle(State.FAILED, reason, [job_subject(maker.job_id)])


@dataclass(slots=True)
class InputReview:
    listed: list[str]  # with those that are withdrawn
    sandbox: Sequence[str]
    stamp: int  # the latest note on any of them
    withdrawn: tuple[str, ...] = ()
    obstacle: Obstacle | None = None

    @property
    def data(self) -> list[str]:
        gone = set(self.withdrawn)
        return [name for name in self.listed if name not in gone]

    def is_overtaken(self, tx: Transaction, job: Job) -> bool:
        return _stamp(notes.of_inputs(tx, job, [*self.listed, *self.sandbox])) > self.stamp


def _stamp(rows: Sequence[Any]) -> int:
    return max((row.id for row in rows), default=0)


@dataclass(frozen=True, slots=True)
class RedoneInputs:
    """For one check of one job, outside any transaction."""

    db: JobDb
    descriptions: Descriptions
    job: Job
    submission: Submission

    def review(self, listed: list[str], sandbox: Sequence[str]) -> Steps[InputReview]:
        job, read = self.job, self.db.read
        rows = yield from read_chunks(
            read, lambda tx, some: notes.of_inputs(tx, job, some), [*listed, *sandbox]
        )
        review = InputReview(listed, sandbox, _stamp(rows))
        rows = withdrawal.binding(job, rows)
        if rows or job.learning.withdrawn:
            review.obstacle = yield from self._withdraw(review, rows)
        makers = sorted({row.maker_id for row in rows} - {0})
        if makers and not review.obstacle:
            review.obstacle = yield from self._add_new_names(review, makers)
        if (
            review.withdrawn
            and not (review.data or review.obstacle)
            and not _is_one_of_many(job, self.submission)
        ):
            reason = f"All of its input was withdrawn, such as {review.withdrawn[0]}"
            review.obstacle = Obstacle(State.FAILED, reason, notes.subjects(job, review.withdrawn[0]))
        if job.learning.is_repinned and not review.obstacle:
            review.obstacle = yield from self._check_replaced(review.data)
        return review

    def _files(self, names: Sequence[str]) -> Steps[dict[str, DataFile]]:
        return dict(
            (yield from read_chunks(self.db.read, lambda tx, some: files_named(tx, some).items(), names))
        )

    def _withdraw(self, review: InputReview, rows: Sequence[Any]) -> Steps[Obstacle | None]:
        job, read = self.job, self.db.read
        before, noted = set(job.learning.withdrawn), {(row.name, row.file_id) for row in rows}
        names = sorted(before.union(name for name, _ in noted))
        files = yield from self._files(names)
        ids = {name: files[name].id if name in files else 0 for name in names}
        names = [name for name in names if name in before or (name, ids[name]) in noted]
        absent = [name for name in names if name not in files]
        # A job that was left with no input may have got it back.
        for each in (
            yield from read_chunks(read, lambda tx, some: Suppliers(tx, job).of_names(some), absent)
        ):
            if read(partial(outdated_jobs.scopes, job_ids=[each.job_id])):
                return outdated_obstacle({each.name: Redoer(*each[:2], each.state)})
        # A glob claims no such name.
        may_go_on = self.submission.description.allows_partial_input
        for name, maker in (
            yield from read_chunks(
                read, lambda tx, some: outdated_jobs.former_makers(tx, some).items(), absent
            )
        ):
            if maker.state is not State.OUTPUTREADY and not (may_go_on and maker.has_ended):
                return outdated_obstacle({name: maker})
        if absent:
            named = set(withdrawal.written_input(job, self.submission)[0]).union(review.sandbox)
            for name in (name for name in absent if name in named):
                reason = (
                    f"Its input {name} was withdrawn, and the JDL names that file, so it can't go without"
                )
                return Obstacle(State.FAILED, reason, notes.subjects(job, name))
        old = dict(
            (yield from read_chunks(read, lambda tx, some: outdated_jobs.redoers(tx, some).items(), names))
        )
        data = set(review.listed)
        present = [name for name in names if name in files and name in data and name not in old]
        query = withdrawal.query_of(job, self.submission)
        gone = {*absent, *(yield from withdrawal.deselected(read, job, query, present))}
        review.withdrawn = tuple(name for name in review.listed if name in gone)
        return None

    def _add_new_names(self, review: InputReview, makers: list[int]) -> Steps[Obstacle | None]:
        """What redone jobs write under new names belongs to a pattern that matches it."""
        job, read = self.job, self.db.read
        written, query = withdrawal.written_input(job, self.submission)
        patterns = yield from PatternSet.of(filter(logical_names.is_pattern, written))
        is_split = self.submission.part(job).kind == "files"
        parent = read(lambda tx: load_progress(tx, [job.root_id]))[job.root_id] if is_split else None
        if not patterns.ranges or (parent and parent.phase is Phase.OPEN):
            return None
        # Its own submission's jobs could be waiting for it, unless they are earlier nodes, which have ended.
        if obstacle := (yield from self._await_names(patterns, [n for n in makers if n != job.root_id])):
            return obstacle
        known, new = set(review.listed), []
        # Only a split's own pin is never renewed.
        pin = read(lambda tx: input_versions.first_pin(tx, job.root_id)) if parent else 0
        for name in read(lambda tx: notes.new_names(tx, makers, pin)):
            if name not in known and (yield from patterns.overlapping(name)):
                new.append(name)
        files = yield from self._files(new)
        new = [
            n for n, f in files.items() if f.readable_by(job.owner, job.owner_group) and f.job_id != job.id
        ]
        missed = set(new).difference((yield from withdrawal.deselected(read, job, query, new)))
        if missed and not parent:
            review.listed = yield from _in_order(written, known | missed)
            self.descriptions.replace_matched_files(job, review.listed)
            return None
        for position in parent.layout.block(job.position).leaves if parent and missed else ():
            missed.difference_update(self.descriptions.group(job.root_id, position))
            yield 2
        if not missed:
            return None
        name = min(missed)
        return Obstacle(
            State.FAILED,
            f"The redone job {files[name].job_id} now writes {name} too, which no subjob of this campaign "
            "reads. Submit the campaign again with ReplaceOutput, so that its input is divided anew",
        )

    def _await_names(self, patterns: PatternSet, makers: list[int]) -> Steps[Obstacle | None]:
        may_go_on, skipped = self.submission.description.allows_partial_input, 0

        def page(tx: Transaction) -> tuple[Sequence[Any], dict[int, State]]:
            rows = tx.rows(_OPEN_NAMES, keys=makers, most=_PAGE, skipped=skipped)
            return rows, states_of(tx, rows)

        while makers:
            rows, states = self.db.read(page)
            yield 2 * QUERY_COST + len(rows)
            for row in rows:
                state = states[row.job_id]
                is_excused = state is State.OUTPUTREADY or (may_go_on and state in FINAL)
                if not is_excused and (yield from patterns.overlapping(row.name)):
                    return outdated_obstacle({row.name: Redoer(row.job_id, row.root_id, state)})
            if len(rows) < _PAGE:
                break
            skipped += _PAGE
        return None

    def _check_replaced(self, names: list[str]) -> Steps[Obstacle | None]:
        """A reschedule takes files as they now are, but the query never chose what has replaced one."""
        job, read = self.job, self.db.read
        if not (query := withdrawal.query_of(job, self.submission)):
            return None
        replaced = yield from read_chunks(read, lambda tx, some: input_versions.newer(tx, job, some), names)
        for name in (yield from withdrawal.deselected(read, job, query, replaced)):
            reason = (
                f"The input file {name} was replaced by one that InputDataQuery doesn't take. "
                f"To go on without it, run `dirac-wms redo {name}`"
            )
            return Obstacle(State.FAILED, reason, notes.subjects(job, name))
        return None


def _is_one_of_many(job: Job, submission: Submission) -> bool:
    """Only a subjob of a split can be done without, and not a plain job or node."""
    return bool(job.parent_id) and submission.part(job).kind in SPLITS


def _in_order(written: Sequence[str], names: set[str]) -> Steps[list[str]]:
    """As a first resolution gives them: by entry, and then by name."""
    entries, places = (yield from PatternSet.of(written)), dict[str, int]()
    rank = {entry: number for number, entry in enumerate(dict.fromkeys(written))}
    for name in names:
        places[name] = min(map(rank.__getitem__, (yield from entries.overlapping(name))))
    return sorted(names, key=lambda name: (places[name], name))
