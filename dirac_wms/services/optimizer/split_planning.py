"""Lets a parent be split once its dependencies are met: divides its input, and claims its output names."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from dirac_wms import jdl
from dirac_wms.core import logical_names
from dirac_wms.core.campaigns.grouping import InputFile, group_files
from dirac_wms.core.campaigns.merging import MergeTree
from dirac_wms.core.campaigns.progress import Intent, Phase, Progress
from dirac_wms.core.errors import BadInput, Conflict, NotPermitted, TooLarge
from dirac_wms.core.limits import CAMPAIGN_FILES, JOB_FILES, SUBJOBS
from dirac_wms.core.states import State
from dirac_wms.db.database import Transaction
from dirac_wms.services.common.steps import Steps, in_slices, read_chunks
from dirac_wms.services.data.input_patterns import input_versions
from dirac_wms.services.data.input_patterns.patterns import Patterns, Resolution
from dirac_wms.services.data.metadata.inheritance import shared_by_files
from dirac_wms.services.data.output_names import claims, output_listing
from dirac_wms.services.data.output_names.coverage import Extent
from dirac_wms.services.data.output_names.naming import Batch, Namer
from dirac_wms.services.data.output_names.producers import load_producers, save_producer
from dirac_wms.services.data.pattern_sets import clean_all
from dirac_wms.services.data.replicas import files_named
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, Ledger
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.sections import pack_groups, save_sections
from dirac_wms.services.jobdb.submission import Submission
from dirac_wms.services.optimizer.block_division import BlockDivision
from dirac_wms.services.optimizer.readiness import Finding, examine_jobs, refusal, time_subject, too_early

# Until it is released or rescheduled.
_ASLEEP = Finding(State.READY)


def total_jobs(description: jdl.Description, leaves: int) -> int:
    """A combined campaign must have its counts, unless `leaves` is 0."""
    if isinstance(description, jdl.Combined) and leaves:
        return description.layout.total
    return MergeTree(leaves, description.merge.fan_in).total if description.merge and leaves else leaves


def written_inputs(description: jdl.Description) -> list[str]:
    """Of a split by files."""
    return [logical_names.clean(name, patterns=True) for name in description.file_split.input_data]


def is_searched(description: jdl.Description) -> bool:
    """Whether the files of a split by files depend on when they are looked for."""
    splits = (part.file_split for part in description.parts if part.kind == "files")
    return any(split.query or any(map(logical_names.is_pattern, split.input_data)) for split in splits)


class Division(NamedTuple):
    groups: list[list[str]]  # by position, or none if the resolution has an obstacle
    counts: list[int]  # by block, in a combined campaign
    resolution: Resolution


def divide(db: JobDb, patterns: Patterns, parent: Job, submission: Submission) -> Steps[Division]:
    """For a campaign that `divides_files`."""
    description, grouped = submission.description, partial(_grouped, db, parent)
    if isinstance(description, jdl.Combined):
        return Division(
            *(yield from BlockDivision(db, patterns, parent, submission, description, grouped).run())
        )
    written = yield from clean_all(description.file_split.input_data)
    resolution = yield from patterns.resolve(parent, submission, written, CAMPAIGN_FILES)
    return Division((yield from grouped(description, resolution.names)), [], resolution)


def _grouped(
    db: JobDb, parent: Job, description: jdl.Description, names: Sequence[str]
) -> Steps[list[list[str]]]:
    split = description.file_split
    files = yield from read_chunks(db.read, lambda tx, some: _input_files(tx, parent, some), names)
    most_files = min(split.files_per_job or JOB_FILES, JOB_FILES)
    groups = group_files(files, most_files, split.bytes_per_job, consecutive=bool(description.merge))
    if len(groups) > SUBJOBS:
        raise TooLarge(f"the files make {len(groups):,} subjobs, and the limit is {SUBJOBS:,}")
    if description.merge and (whole := description.merge_payload(parent.id)).required_metadata:
        # The merge would fail for it, after all the computing.
        yield from shared_by_files(db.read, parent, whole, names)
    return groups


def _input_files(tx: Transaction, parent: Job, names: Sequence[str]) -> list[InputFile]:
    known = {
        name: InputFile(name, file.size, file.elements)
        for name, file in files_named(tx, names).items()
        if file.readable_by(parent.owner, parent.owner_group)
    }
    return [known.get(name) or InputFile(name, None, frozenset()) for name in names]


def _enter(phase: Phase, finding: Finding | None, progress: Progress) -> None:
    if finding:
        phase = Phase.REFUSED if finding.state is State.FAILED else Phase.BLOCKED
    progress.phase, progress.blocker = phase, finding.reason if finding else ""


@dataclass(slots=True)
class ParentCheck:
    """Takes a parent out of its CHECK phase, unless things change meanwhile."""

    db: JobDb
    descriptions: Descriptions
    patterns: Patterns
    parent: Job
    seen: Progress
    submission: Submission
    _groups: list[list[str]] = field(default_factory=list)
    _counts: list[int] = field(default_factory=list)
    _blocks: str | None = None
    _version: int = 0
    _first_id: int = 0
    _total: int = 0

    def steps(self) -> Iterator[None]:
        """Each is short, so that other parents aren't kept waiting. One that is cut off starts afresh."""
        description = self.submission.description
        finding = self.db.read(lambda tx: self._wait(tx, self.seen))
        is_studied = not finding
        if description.room:
            self.db.change(self._open)
            return
        try:
            if not finding and description.divides_files:
                finding = yield from in_slices(self._divide())
            if self._groups:
                # Resizing checks the last subjob.
                count = self._counts or len(self._groups)
                description = yield from self.descriptions.resized(self.parent.id, count)
                self._total = total_jobs(description, len(self._groups))
                self._blocks = description.layout.text if self._counts else None
            namer = replace(output_listing.namer_of(self.parent, self.submission), description=description)
            if not finding and namer.writes and not (yield from self._claim_names(namer)):
                is_studied = False
        except (BadInput, Conflict, NotPermitted) as error:
            finding = refusal(error)
        sections = {} if finding or not self._groups else pack_groups(self._groups, self._counts)
        self.db.change(
            lambda ledger: self._decide(ledger, finding if is_studied else None, is_studied, sections)
        )

    def _open(self, ledger: Ledger) -> None:
        """For a campaign that grows. Its ids are reserved, and names are claimed as subjobs are added."""
        ledger.exclude_others()
        tx, parent_id = ledger.tx, self.parent.id
        current = load_progress(tx, [parent_id])[parent_id]
        if current.phase is not Phase.CHECK:
            return
        finding = self._wait(tx, current)
        if not finding and (producer := load_producers(tx, [parent_id]).get(parent_id)):
            try:
                claims.require_no_successor(tx, producer, parent_id)
                if producer.taken_by:
                    save_producer(tx, producer._replace(taken_by=0))
            except Conflict as error:
                finding = refusal(error)
        (finding or Finding(State.WAITING)).watch(ledger, self.parent)
        ledger.notification.signals = ledger.notification.growing = True
        ledger.edit_parent(parent_id, partial(_enter, Phase.OPEN, finding))

    def _wait(self, tx: Transaction, progress: Progress) -> Finding | None:
        """Patterns are resolved as late as the job may start, to see all that is there by then."""
        description = self.submission.description
        if progress.intent is Intent.KILL:
            return _ASLEEP
        if finding := examine_jobs(tx, description.depends_on):
            return finding
        if is_searched(description):
            if progress.intent is Intent.HOLD:
                return _ASLEEP
            if tx.now < description.not_before:
                return Finding(
                    State.READY, too_early(description.not_before), [time_subject(description.not_before)]
                )
        return None

    def _divide(self) -> Steps[Finding | None]:
        division = yield from divide(self.db, self.patterns, self.parent, self.submission)
        self._groups, self._counts, resolution = division
        self._version = resolution.version
        return resolution.obstacle and Finding.of(resolution.obstacle)

    def _claim_names(self, namer: Namer) -> Generator[None, None, bool]:
        """False if the parent was killed meanwhile, or another server has taken it up."""
        if self._groups:
            self._first_id = self.db.change(lambda ledger: ledger.reserve_ids(self._total))
        producer = namer.producer(self._first_id or self.seen.first_id, self._total or self.seen.total)

        def claim(ledger: Ledger, batch: Batch, extent: Extent, is_first: bool) -> bool:
            ledger.exclude_others()
            current = load_progress(ledger.tx, [self.parent.id])[self.parent.id]
            if current.phase is not Phase.CHECK or current.intent is Intent.KILL:
                return False
            if is_first:
                output_listing.begin_listing(ledger, producer, has_new_ids=bool(self._groups))
            elif load_producers(ledger.tx, [self.parent.id]).get(self.parent.id) != producer:
                return False
            claims.claim(ledger, producer, batch, extent)
            return True

        self.patterns.lister.catch_up()
        batches = output_listing.batches_of(self.db, namer, producer, self._groups)
        for number, (batch, extent) in enumerate(batches):
            if number:
                yield
            yield from in_slices(output_listing.add_survey(self.db, producer, batch))
            if not self.db.change(lambda ledger: claim(ledger, batch, extent, not number)):  # noqa: B023
                return False
        return True

    def _decide(
        self, ledger: Ledger, studied: Finding | None, is_studied: bool, sections: dict[int, bytes]
    ) -> None:
        tx, parent_id = ledger.tx, self.parent.id
        first_id = self._first_id or (ledger.reserve_ids(self._total) if sections else 0)
        ledger.exclude_others()
        current = load_progress(tx, [parent_id])[parent_id]
        if current.phase is not Phase.CHECK:
            return
        finding = self._wait(tx, current) or studied
        producer = load_producers(tx, [parent_id]).get(parent_id)
        is_overtaken = producer and self._first_id and producer.first_id != self._first_id
        if (not finding and (not is_studied or is_overtaken)) or (finding and finding.is_outdated(tx)):
            return

        def edit(progress: Progress) -> None:
            _enter(Phase.SPLITTING, finding, progress)
            if sections and not finding:
                progress.first_id, progress.leaves, progress.total = first_id, len(self._groups), self._total
                progress.blocks = self._blocks

        if not finding and sections:
            save_sections(tx, {parent_id: sections})
            input_versions.pin(tx, [parent_id], self._version)
        if not finding and producer:
            output_listing.end_listing(ledger, parent_id)
        (finding or Finding(State.WAITING)).watch(ledger, self.parent)
        ledger.notification.signals = True
        ledger.edit_parent(parent_id, edit)
