"""Refuses a submission whose output names are taken, or whose input would never come."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from dirac_wms import jdl
from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput
from dirac_wms.core.identity import Caller
from dirac_wms.core.pacing import paced
from dirac_wms.core.spec import Payload
from dirac_wms.db.database import Transaction
from dirac_wms.services.common.steps import Steps, at_once
from dirac_wms.services.data.groups import foreign_names
from dirac_wms.services.data.input_patterns.patterns import Patterns
from dirac_wms.services.data.output_names.naming import Batch, Namer
from dirac_wms.services.data.output_names.output_listing import (
    TRIAL_ID,
    Intention,
    check_intention,
    namer_of,
)
from dirac_wms.services.data.pattern_sets import PatternSet
from dirac_wms.services.data.replicas import any_within
from dirac_wms.services.jobdb.descriptions import with_count
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.submission import Submission
from dirac_wms.services.optimizer.readiness import WAYS_TO_WAIT, examine_jobs, trial_job
from dirac_wms.services.optimizer.split_planning import (
    Division,
    divide,
    is_searched,
    total_jobs,
    written_inputs,
)

# A longer list of names wasn't typed by hand.
_MAY_BE_FOLDERS = 20
# Each takes a search. A wrong one among the rest fails its job.
_QUERIES_CHECKED = 20


class DataAdmission:
    def __init__(self, db: JobDb, patterns: Patterns) -> None:
        self._db = db
        self._patterns = patterns

    def check(self, caller: Caller, submission: Submission, hold: bool) -> Intention | None:
        """None if it has no OutputData."""
        job, description = trial_job(caller, submission), submission.description
        namer = namer_of(job, submission)
        starts_later = hold or description.not_before > 0
        if not (starts_later or description.depends_on or description.is_open_ended):
            self._require_input(job, submission, namer)
        if not namer.writes:
            return None
        if description.replaces_output and namer.has_only_new_names:
            raise BadInput(
                "ReplaceOutput can't replace anything, since %j gives each job's output a new name. "
                "Take %j out, or leave ReplaceOutput out and remove the old results with `dirac-wms data rm`"
            )
        self._patterns.lister.catch_up()
        division = self._division(job, submission, starts_later) if description.divides_files else None
        groups = division.groups if division else []
        if division and groups:
            description = with_count(description, division.counts or len(groups))
            namer = replace(namer, description=description)
        leaves = description.count or (description.room if description.is_measured else 0)
        return check_intention(self._db, namer, groups, total_jobs(description, leaves))

    def _require_input(self, job: Job, submission: Submission, namer: Namer) -> None:
        written = list(dict.fromkeys(_first_inputs(submission)))
        if names := [name for name in written[:_MAY_BE_FOLDERS] if not logical_names.is_pattern(name)]:
            self._db.read(lambda tx: _require_no_folder(tx, job.owner_group, names))
        patterns = list(filter(logical_names.is_pattern, written))
        if hopeless := patterns and at_once(self._patterns.hopeless(job, patterns)):
            for pattern in at_once(_not_own_output(namer, hopeless)):
                raise BadInput(
                    f"InputData has the pattern {pattern}, but no file matches it, "
                    f"and no unfinished job or upload will add one. {WAYS_TO_WAIT}"
                )
        for position, files in islice(_queried_inputs(submission), _QUERIES_CHECKED):
            if len(at_once(_not_own_output(namer, files))) == len(files):
                reader = replace(job, position=position)
                if problem := at_once(self._patterns.hopeless_query(reader, submission, files)):
                    raise BadInput(problem)

    def _division(self, job: Job, submission: Submission, starts_later: bool) -> Division | None:
        """It has no groups if they are known only later."""
        description = submission.description
        if starts_later and is_searched(description):
            return None
        if self._db.read(lambda tx: examine_jobs(tx, description.depends_on)):
            return None
        return at_once(divide(self._db, self._patterns, job, submission))


def _require_no_folder(tx: Transaction, group: str, names: Sequence[str]) -> None:
    folders = [name for name in names if any_within(tx, [f"{name}/"])]
    foreign = foreign_names(tx, group, folders)
    for name in (name for name in folders if name not in foreign):
        raise BadInput(f"InputData has {name}, which is a folder: write {name}/ for all the files in it")


def _first_inputs(submission: Submission) -> Iterator[str]:
    for _, part in _first_splits(submission):
        yield from written_inputs(part)
    for _, payload in _first_payloads(submission):
        yield from _cleaned(payload)


def _queried_inputs(submission: Submission) -> Iterator[tuple[int, list[str]]]:
    """The InputData of those that have a query, each with its job's position."""
    for position, part in _first_splits(submission):
        if part.file_split.query:
            yield position, list(dict.fromkeys(written_inputs(part)))
    for position, payload in _first_payloads(submission):
        if payload.input_query:
            yield position, list(dict.fromkeys(_cleaned(payload)))


def _first_splits(submission: Submission) -> Iterator[tuple[int, jdl.Description]]:
    """The splits by files that wait for no node, each with its first position."""
    for position in (block.leaves.start for block in submission.merge_tree.blocks):
        part = submission.description.at(position)[0]
        if part.kind == "files" and not submission.awaited(position):
            yield position, part


def _first_payloads(submission: Submission) -> Iterator[tuple[int, Payload]]:
    """Of every node that waits for no other, but only of the ends of a sequence. None of a split by files."""
    description = submission.description
    for position in description.ends:
        is_first = description.at(position)[0].kind != "files" and not submission.awaited(position)
        if is_first and description.names_inputs(position):
            yield position, description.payload(position, TRIAL_ID + position)


def _cleaned(payload: Payload) -> Iterator[str]:
    return (logical_names.clean(name, patterns=True) for name in paced(payload.input_data))


def _not_own_output(namer: Namer, written: Sequence[str]) -> Steps[Sequence[str]]:
    """Those of the patterns that no job of this submission supplies."""
    if namer.description.kind in ("job", "files") or not namer.writes:
        return written
    patterns, left = (yield from PatternSet.of(written)), set(written)
    batches = namer.batches(namer.producer(TRIAL_ID, 0))
    names: Iterable[str] = (name for batch in batches for _, name in batch.names)
    if isinstance(whole := namer.description, jdl.Combined) and (whole.noun == "node" or whole.divides_files):
        names = namer.in_outline(Batch()).outlines if whole.noun == "node" else ()
    for name in names:
        left.difference_update((yield from patterns.overlapping(name)))
        if not left:
            break
    return [pattern for pattern in written if pattern in left]
