"""What a job needs from other jobs and from the catalogue, and whether it has it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.core.campaigns.progress import JobKind, Progress
from dirac_wms.core.errors import WmsError
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import JOB_FILES
from dirac_wms.core.spec import Payload
from dirac_wms.core.states import State
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import jobs, waits
from dirac_wms.db.tables.archive_tables import dependencies
from dirac_wms.jdl.subjobs.expansion import Events
from dirac_wms.services.common.steps import Steps, read_chunks
from dirac_wms.services.data import groups
from dirac_wms.services.data.input_patterns import input_versions
from dirac_wms.services.data.input_patterns.patterns import Obstacle, Patterns
from dirac_wms.services.data.input_patterns.pending_inputs import Supplier, Suppliers
from dirac_wms.services.data.metadata.inheritance import shared_by_files, shared_by_subjobs
from dirac_wms.services.data.output_names.output_listing import TRIAL_ID
from dirac_wms.services.data.pattern_sets import clean_all
from dirac_wms.services.data.redone import notes
from dirac_wms.services.data.redone.outdated_jobs import redoers
from dirac_wms.services.data.replicas import files_named, placement
from dirac_wms.services.jobdb import blocks, merges, sample_gaps
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, job_subject
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.jobdb.submission import Submission
from dirac_wms.services.optimizer.redone_inputs import (
    InputReview,
    RedoneInputs,
    held_by_redo,
    outdated_obstacle,
)
from dirac_wms.storage.element import SERVER
from dirac_wms.wire.checksums import is_adler32
from dirac_wms.wire.staging import CHECKING_LEVEL, PARTS_SUFFIX

TOO_EARLY = "Waiting until"
_TIME = "time:"
# A job with more files than this reads them in several steps, between which they could change.
_FILES_AT_ONCE = 1000
_SUBJECTS = sa.select(waits.c.subject).where(waits.c.job_id == sa.bindparam("job"))
_TIMES = sa.select(waits.c.subject).where(
    waits.c.subject.between(_TIME, sa.bindparam("now")), waits.c.due == sa.false()
)
_ARCHIVED = (
    sa.select(dependencies.c.needed_id, dependencies.c.state)
    .where(dependencies.c.needed_id.in_(KEYS), dependencies.c.state.is_not(None))
    .distinct()
)
_STATES = sa.select(jobs.c.id, jobs.c.state).where(jobs.c.id.in_(KEYS))

Storage = tuple[tuple[str, ...], ...]
WAYS_TO_WAIT = (
    "To wait for data, first submit the job that makes it, or name that job in DependsOn, "
    "or name the files one by one, or submit with --hold and release the job once the data is there"
)


@dataclass(slots=True)
class Wants:
    job_ids: list[int] = field(default_factory=list)
    spans: list[range] = field(default_factory=list)  # the ids of split nodes that have no merge
    data: list[str] = field(default_factory=list)  # these decide where the job can run
    sandbox: list[str] = field(default_factory=list)  # these only have to exist
    obstacle: Obstacle | None = None  # from the jobs and uploads that supply its input
    unresolved: bool = False  # a look at its files waits for its dependencies or its NotBefore
    merge_fraction: float | None = None  # for a merge job
    # For a final merge that counts events and not subjobs: each part of its sample, by the id of its parent.
    sample: list[tuple[int, Events]] = field(default_factory=list)
    not_before: int = 0
    review: InputReview | None = None  # of its files, once they are known
    # If its many files were all found ready: their placement then, and the elements and level they need.
    found_ready: tuple[Counter[tuple[str, str]], Storage, int] | None = None

    def __bool__(self) -> bool:
        files = self.data or self.sandbox or self.obstacle or self.review
        return bool(self.job_ids or self.spans or files or self.merge_fraction or self.not_before)

    def examine_jobs(self, tx: Transaction) -> "Finding | None":
        return examine_jobs(tx, [*self.job_ids, *blocks.holding_up(tx, self.spans)])

    def must_be_pinned(self, job: Job) -> bool:
        """Whether its submission reads files at more than one time."""
        return len(self.data) + len(self.sandbox) > (0 if job.parent_id else _FILES_AT_ONCE)

    @property
    def size(self) -> int:
        return len(self.job_ids) + len(self.data) + len(self.sandbox)


@dataclass(frozen=True, slots=True)
class Finding:
    """Waiting if the job can go ahead, Ready if it must wait, or Failed."""

    state: State
    reason: str = ""
    subjects: Sequence[str] = ()  # a change of any of these calls for another check
    storage: Storage = ()
    # It rests on a scan of the catalogue, which is too slow to repeat while others are excluded.
    scanned: bool = False
    until: float | None = None  # when it is to be checked again, whatever happens
    wakes: Sequence[str] = ()  # subjects whose watchers are to have one too
    pilot_level: int = 0  # the lowest that can verify its input

    @classmethod
    def of(cls, obstacle: Obstacle) -> "Finding":
        return cls(obstacle.state, obstacle.reason, obstacle.subjects, scanned=True, wakes=obstacle.wakes)

    def is_outdated(self, tx: Transaction) -> bool:
        """Whether the job for whose end this one is to fail has been rescheduled since the scan."""
        if not (self.scanned and self.state is State.FAILED):
            return False
        rows = tx.rows_in(_STATES, [int(each[4:]) for each in self.subjects if each.startswith("job:")])
        return any(row.state not in (State.FAILED, State.KILLED) for row in rows)

    def watch(self, ledger: Ledger, job: Job) -> None:
        ledger.signal(self.wakes)
        if not (self.scanned and self.state is State.READY):
            ledger.watch(job, self.subjects)
            return
        watched = {row.subject for row in ledger.tx.rows(_SUBJECTS, job=job.id)}
        if not watched.issuperset(self.subjects):
            # One may have changed since the scan, so it takes one more look, now that none can be missed.
            ledger.watch(job, self.subjects)
            ledger.check_again(job)


def refusal(error: WmsError) -> Finding:
    return Finding(State.FAILED, error.message)


def is_independent(submission: Submission, job: Job) -> bool:
    """True for most jobs, and quick to tell."""
    description = submission.description
    if submission.stored.remake or description.not_before:
        return False
    if job.is_merge or submission.part(job).kind == "files" or submission.awaited(job.position):
        return False
    if description.depends_on and not job.parent_id:
        return False
    if not description.names_inputs(job.position):
        return True
    payload = description.payload(job.position, job.id)
    return not (payload.input_data or sandbox_names(payload))


def sandbox_names(payload: Payload) -> list[str]:
    return [logical_names.clean(entry) for entry in payload.remote_inputs if logical_names.is_logical(entry)]


class Readiness:
    def __init__(self, db: JobDb, descriptions: Descriptions, patterns: Patterns) -> None:
        self._patterns = patterns
        self._db = db
        self._descriptions = descriptions

    def wants(self, job: Job) -> Steps[Wants]:
        """Call it outside any transaction. It raises BadInput for a wrong name, or metadata that it lacks."""
        submission = self._descriptions.of(job)
        if job.learned and job.learning.is_redone and (held := self._db.read(partial(held_by_redo, job=job))):
            return Wants(obstacle=held)
        if is_independent(submission, job):
            return Wants()
        description, payload = submission.description, self._descriptions.payload(job)
        wants = Wants(sandbox=sandbox_names(payload), not_before=description.not_before)
        if job.is_merge:
            wants.merge_fraction = submission.part(job).merge_job.rule.min_success_fraction
            if (description.extension or description.is_measured) and submission.is_final_merge(job):
                parts = {
                    n: self._descriptions.get(n).description
                    for n in (*submission.earlier_parts(job), job.root_id)
                }
                wants.sample = [(parent_id, part.events) for parent_id, part in parts.items()]
                wants.unresolved = not all(part.count for part in parts.values())
            if payload.inherits_metadata and submission.is_final_merge(job):
                wants.unresolved |= bool(self._db.read(lambda tx: _examine_merge(tx, job, wants)))
                if not wants.unresolved:
                    leaves = submission.merge_tree.leaves(job.position)
                    yield from shared_by_subjobs(self._db.read, job, payload, leaves)
            return wants
        # A parent's own DependsOn is met before it is split.
        first_id = job.id - job.position
        awaited = [
            range(first_id + span.start, first_id + span.stop) for span in submission.awaited(job.position)
        ]
        wants.job_ids = [span[0] for span in awaited if len(span) == 1]
        wants.spans = [span for span in awaited if len(span) > 1]
        if not job.parent_id:
            wants.job_ids = list(description.depends_on)
        if (names := self._descriptions.listed_input(job, payload)) is not None:
            wants.data = names
            if (names or wants.sandbox) and not submission.stored.remake:
                redone = RedoneInputs(self._db, self._descriptions, job, submission)
                wants.review = yield from redone.review(names, wants.sandbox)
                wants.data, wants.obstacle = wants.review.data, wants.review.obstacle
            if (names := wants.data + wants.sandbox) and not wants.obstacle:
                wants.obstacle = yield from self._patterns.obstacle(job, submission, names)
        else:
            written = yield from clean_all(payload.input_data)
            yield from self._match(job, submission, wants, written)
        if payload.inherits_metadata and not wants.obstacle:
            # Until then its input may still be replaced or mended.
            if self._db.read(lambda tx: tx.now < wants.not_before or wants.examine_jobs(tx)):
                wants.unresolved = True
            else:
                yield from shared_by_files(self._db.read, job, payload, wants.data)
        if len(wants.data) > _FILES_AT_ONCE and not wants.obstacle:
            yield from self._examine_in_steps(job, wants)
        return wants

    def _examine_in_steps(self, job: Job, wants: Wants) -> Steps[None]:
        """So that `examine`, which is repeated under the lock, need only see that nothing has changed."""
        seen = Counter[tuple[str, str]]()

        def look(tx: Transaction, names: Sequence[str], are_data: bool) -> list[Finding]:
            seen.update(placement(tx, names))
            return [
                _examine_files(tx, job, Wants(data=list(names)) if are_data else Wants(sandbox=list(names)))
            ]

        data = list(dict.fromkeys(wants.data))
        sandbox = list(set(wants.sandbox).difference(data))
        findings = yield from read_chunks(self._db.read, partial(look, are_data=True), data)
        findings += yield from read_chunks(self._db.read, partial(look, are_data=False), sandbox)
        if all(finding.state is State.WAITING for finding in findings):
            wants.found_ready = (
                seen,
                _least(frozenset(each) for finding in findings for each in finding.storage),
                max(finding.pilot_level for finding in findings),
            )

    def _match(self, job: Job, submission: Submission, wants: Wants, written: list[str]) -> Steps[None]:
        """Patterns are resolved as late as the job may start, to see all that is there by then."""
        if self._db.read(lambda tx: tx.now < wants.not_before or wants.examine_jobs(tx)):
            wants.unresolved = True
            return
        wants.obstacle, names, version = yield from self._patterns.resolve(
            job, submission, written, JOB_FILES
        )
        if names:
            self._db.write(lambda tx: input_versions.pin(tx, [job.root_id], version))
            wants.data = self._descriptions.fix_matched_files(job, list(names))


def examine(tx: Transaction, job: Job, wants: Wants) -> Finding | None:
    """None if `wants` is out of date, as when its patterns can be resolved now."""
    if tx.now < wants.not_before:
        return Finding(State.READY, too_early(wants.not_before), until=wants.not_before)
    if finding := wants.examine_jobs(tx):
        return finding
    if finding := _examine_merge(tx, job, wants):
        return finding
    if wants.unresolved:
        return None
    if wants.obstacle:
        finding = Finding.of(wants.obstacle)
        return None if finding.is_outdated(tx) else finding
    finding = _examine_files(tx, job, wants)
    # Many files that are as they were found need no second look.
    is_sure = not wants.review or (wants.found_ready and finding.state is State.WAITING)
    return finding if is_sure or not (wants.review and wants.review.is_overtaken(tx, job)) else None


def _examine_merge(tx: Transaction, job: Job, wants: Wants) -> Finding | None:
    if wants.merge_fraction:
        parent = load_progress(tx, [job.parent_id])[job.parent_id]
        if unfinished := merges.unfinished_input(tx, parent, job):
            return Finding(State.READY, "Waiting for its inputs to finish", [job_subject(unfinished)])
        if wants.sample:
            return _examine_sample(tx, parent, wants, wants.merge_fraction)
        if reason := merges.too_many_gaps(tx, parent, job, wants.merge_fraction):
            return Finding(State.FAILED, reason)
    return None


def _examine_sample(tx: Transaction, parent: Progress, wants: Wants, fraction: float) -> Finding | None:
    earlier = [part for part, _ in wants.sample[:-1]]
    if reason := merges.lacked_inputs(tx, parent, parent.total - 1, fraction):
        return Finding(State.FAILED, reason)
    if earlier and (lack := sample_gaps.lack_in_earlier_parts(tx, parent.job_id, earlier, fraction)):
        if lack.awaited:
            return Finding(lack.state, lack.reason, [job_subject(lack.awaited)])
        return Finding(lack.state, lack.reason, until=tx.now + 1 if lack.state is State.READY else None)
    if (
        fraction < 1
        and not wants.unresolved
        and (reason := sample_gaps.too_few_events(tx, wants.sample, fraction))
    ):
        return Finding(State.FAILED, reason)
    return None


def too_early(not_before: int) -> str:
    return f"{TOO_EARLY} {iso_time(not_before)}, its NotBefore"


def examine_jobs(tx: Transaction, job_ids: Sequence[int]) -> Finding | None:
    """None once they are all Outputready. A node that hasn't been made yet is simply not finished."""
    states = {row.id: row.state for row in tx.rows_in(_STATES, job_ids)}
    states |= dict(tx.rows_in(_ARCHIVED, [job_id for job_id in job_ids if job_id not in states]))
    if ended := [job_id for job_id in job_ids if states.get(job_id) in (State.FAILED, State.KILLED)]:
        how = "failed" if states[ended[0]] == State.FAILED else "was killed"
        return Finding(State.FAILED, f"It depends on job {ended[0]}, which {how}", [job_subject(ended[0])])
    if unfinished := [job_id for job_id in job_ids if states.get(job_id) != State.OUTPUTREADY]:
        reason = f"Waiting for job {unfinished[-1]}{_and_more(unfinished)}"
        return Finding(State.READY, reason, [job_subject(job_id) for job_id in unfinished])
    return None


def time_subject(time: float) -> str:
    """What is signalled at that time, for a parent, which the Optimizer never takes up."""
    return f"{_TIME}{int(time):020}"


def signal_times(db: JobDb) -> bool:
    """A background duty: wakes the jobs that wait for a time which has now come."""
    if subjects := [row.subject for row in db.read(lambda tx: tx.rows(_TIMES, now=time_subject(tx.now)))]:
        db.change(lambda ledger: ledger.signal(subjects))
    return False


def _examine_files(tx: Transaction, job: Job, wants: Wants) -> Finding:
    names = wants.data + wants.sandbox
    if wants.found_ready and wants.found_ready[0] == placement(tx, list(dict.fromkeys(names))):
        return Finding(State.WAITING, "", names, wants.found_ready[1], pilot_level=wants.found_ready[2])
    files = files_named(tx, names)
    lacking = [n for n in names if n not in files or not files[n].readable_by(job.owner, job.owner_group)]
    for name in groups.foreign_names(tx, job.owner_group, lacking):
        return Finding(State.FAILED, f"The input file {groups.in_foreign_folder(name)}")
    for name in (name for name in lacking if name in files):
        return Finding(State.FAILED, f"The input file {name} belongs to another group")
    if old := outdated_obstacle(redoers(tx, [name for name, file in files.items() if file.job_id])):
        return Finding(old.state, old.reason, old.subjects)
    if changed := input_versions.changed(tx, job, files):
        return Finding(
            State.FAILED,
            f"The input file {changed[0]}{_and_more(changed)} was replaced after the input was settled. "
            "Run `dirac-wms redo` on that file to use only its new version, or reschedule the job to go on "
            "with the files as they are",
            notes.subjects(job, changed[0]),
        )
    if missing := [name for name in names if name not in files or not files[name].elements]:
        what = "a good replica of" if missing[0] in files else "the input file"
        writers = Suppliers(tx, job).of_names(missing[:1])
        reason = f"Waiting for {what} {missing[0]}{_and_more(missing)}{_cause(tx, job, missing[0], writers)}"
        return Finding(State.READY, reason, [*missing, *(job_subject(each.job_id) for each in writers)])
    places = (files[name].elements for name in wants.data if SERVER not in files[name].elements)
    level = CHECKING_LEVEL if any(is_adler32(file.sha256) for file in files.values()) else 0
    return Finding(State.WAITING, "", names, _least(places), pilot_level=level)


def _cause(tx: Transaction, job: Job, name: str, writers: Sequence[Supplier]) -> str:
    """Why a missing file may never come, if anything shows that."""
    if writers and all(each.has_ended for each in writers):
        return f": job {max(writers).job_id} ended without writing it"
    parts = files_named(tx, [name + PARTS_SUFFIX]).get(name + PARTS_SUFFIX)
    if parts and parts.job_id and not writers and parts.readable_by(job.owner, job.owner_group):
        return f": job {parts.job_id} wrote {parts.name} instead"
    return ""


def _least(places: Iterable[frozenset[str]]) -> Storage:
    """A CE that is close to one of {a} is close to one of {a, b}."""
    distinct = set(places)
    least = (elements for elements in distinct if not any(other < elements for other in distinct))
    return tuple(sorted(tuple(sorted(elements)) for elements in least))


def _and_more(items: Sequence[object]) -> str:
    return f" and {len(items) - 1} more" if len(items) > 1 else ""


def trial_job(caller: Caller, submission: Submission) -> Job:
    """What a submission's input is looked up for, before it is registered."""
    kind = JobKind.PARENT if submission.description.divides_files else JobKind.JOB
    return Job(TRIAL_ID, kind.value, 0, 0, caller.owner, caller.group, "", "", "", None, 0)
