"""Claims a submission's output names: at once if they are few, else in steps before any subjob is made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache

from dirac_wms import jdl
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.tables.data_tables import block_merges, covers
from dirac_wms.db.tables.data_tables import claims as claim_rows
from dirac_wms.services.common.steps import Steps, at_once
from dirac_wms.services.data.output_names import claims
from dirac_wms.services.data.output_names.block_naming import BlockNamer
from dirac_wms.services.data.output_names.claim_search import Survey, survey
from dirac_wms.services.data.output_names.coverage import DROP_COVERS, Extent, extent_of_rerun, stale_results
from dirac_wms.services.data.output_names.naming import SPLITS, Batch, Cover, Namer, Producer
from dirac_wms.services.data.output_names.producers import DROP_CLAIMS, load_producers, save_producer
from dirac_wms.services.data.output_names.released_results import ReleasedJobs
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, job_subject
from dirac_wms.services.jobdb.submission import Submission

# Stands for the id of a job that isn't registered yet. It is later than any other.
TRIAL_ID = 10**17
_ALWAYS_CHECKED = 10  # batches
Groups = Sequence[Sequence[str]]


def namer_of(job: Job, submission: Submission) -> Namer:
    if isinstance(submission.description, jdl.Combined):
        return _block_namer(job.owner, job.owner_group, job.root_id, submission.description)
    return Namer(job.owner, job.owner_group, job.root_id, submission.description, submission.stored.edition)


# The outlines of many blocks take long to work out, and each block's check asks for them.
_block_namer = lru_cache(maxsize=4)(BlockNamer)


def extent_of(namer: Namer, groups: Groups) -> Extent:
    description = namer.description
    if description.kind not in SPLITS:
        return _covers_all
    if description.kind in ("parametric", "production"):
        parameters = cache(lambda: set(map(namer.parameter, range(description.count or 1))))
        return lambda cover: cover.start in parameters()
    if description.kind == "files":
        inputs = {name for group in groups for name in group}
        return lambda cover: cover.start in inputs
    first, events = description.events.span
    span = range(first, first + events)
    return lambda cover: bool(cover.events) and cover.span[0] in span and cover.span[-1] in span


def _covers_all(cover: Cover) -> bool:
    return True


def batches_of(db: JobDb, namer: Namer, producer: Producer, groups: Groups) -> Iterator[tuple[Batch, Extent]]:
    """Each with what its campaign, or its block, covers. The first of each also has the stale results."""
    last = None
    extent: Extent = _covers_all
    for batch in namer.batches(producer, groups):
        own = batch.share.namer if batch.share else namer
        if own is not last:
            span = batch.share.positions if batch.share else range(len(groups))
            last, extent = own, extent_of(own, groups[span.start : span.stop])
            if batch.names and own.input_patterns:
                batch.stale = db.read(lambda tx: stale_results(tx, own))  # noqa: B023
        yield batch, extent


def add_survey(db: JobDb, producer: Producer, batch: Batch) -> Steps[None]:
    if batch.names:
        batch.survey = yield from survey(db.read, producer, [name for _, name in batch.names])


@dataclass(frozen=True, slots=True)
class Intention:
    """The output of a submission that has been checked, and isn't registered yet."""

    namer: Namer
    groups: Groups  # of a split by files, if they are known
    is_small: bool  # so that one transaction claims it all
    extent: Extent  # this and the next are of its first batch
    survey: Survey | None

    def claim(self, ledger: Ledger, root_id: int, total: int) -> None:
        """In the transaction that registers it. `total` is 0 if its subjobs have no ids yet."""
        namer = replace(self.namer, root_id=root_id)
        is_plain, is_split = namer.description.kind == "job", namer.description.divides_files
        producer = namer.producer(root_id + (not is_plain), total or is_plain)
        if namer.description.room:
            producer, batch = producer._replace(merge_id=None), Batch()
        elif not is_split:
            batch = next(namer.batches(producer))
        elif self.groups:
            batch = next(namer.batches(namer.producer(TRIAL_ID, 0), self.groups))
            batch.names = [(root_id, name) for _, name in batch.names]
            batch.covers = [cover._replace(job_id=root_id) for cover in batch.covers]
        else:
            batch = Batch()
        batch.survey = self.survey
        claims.claim(ledger, producer, batch if self.is_small else namer.in_outline(batch), self.extent)
        save_producer(ledger.tx, producer)


def check_intention(db: JobDb, namer: Namer, groups: Groups, total: int) -> Intention:
    """Raises Conflict if a name is taken. For a split by files, `namer` has the count if `groups` does."""
    is_split, count = namer.description.divides_files, 0
    producer = namer.producer(TRIAL_ID + 1, total)
    batches = batches_of(db, namer, producer, groups) if groups or not is_split else ()
    first_survey, first_extent = None, None
    for count, (batch, extent) in enumerate(batches, 1):
        at_once(add_survey(db, producer, batch))
        if count == 1:
            first_survey, first_extent = batch.survey, extent
        db.read(lambda tx: claims.check(tx, producer, batch, extent))  # noqa: B023
        # Where nothing could be in its way, the owner of a huge campaign needn't wait for the rest.
        if count == _ALWAYS_CHECKED and not is_split:
            outlines = namer.in_outline(Batch()).outlines
            if not db.read(lambda tx: claims.any_near(tx, outlines)):  # noqa: B023
                break
    is_small = count == 1 and not (is_split or namer.description.room)
    return Intention(namer, groups, is_small, first_extent or _covers_all, first_survey)


def begin_listing(ledger: Ledger, producer: Producer, has_new_ids: bool) -> None:
    tx = ledger.tx
    if earlier := load_producers(tx, [producer.job_id]).get(producer.job_id):
        claims.require_no_successor(tx, earlier, producer.job_id)
    if has_new_ids:
        forget_subjobs(tx, producer.job_id)
    save_producer(tx, producer)


def forget_subjobs(tx: Transaction, root_id: int) -> None:
    """For a parent that made none."""
    for table in (claim_rows, covers):
        tx.execute(table.delete().where(table.c.root_id == root_id, table.c.job_id != root_id))
    tx.execute(block_merges.delete().where(block_merges.c.root_id == root_id))


def end_listing(ledger: Ledger, root_id: int) -> None:
    """Drops the outline, and tells those who waited for it."""
    ledger.tx.change_in(DROP_CLAIMS, [root_id])
    ledger.tx.change_in(DROP_COVERS, [root_id])
    ledger.signal([job_subject(root_id)])


def claim_again(ledger: Ledger, job: Job, batch: Batch) -> None:
    """For a job that is to run again, and may have been ended meanwhile. Raises Conflict."""
    ledger.exclude_others()
    if producer := load_producers(ledger.tx, [job.root_id]).get(job.root_id):
        claims.require_no_successor(ledger.tx, producer, job.id)
        batch.stale = claims.stale_names(ledger.tx, job.id)
        block = batch.share.job_ids if batch.share else None
        claims.claim(ledger, producer, batch, extent_of_rerun(ledger.tx, job.root_id, batch.covers, block))
        if producer.taken_by:
            save_producer(ledger.tx, producer._replace(taken_by=0))


class OutputLister:
    """Lists what stored jobs will write."""

    def __init__(self, db: JobDb, archive: Database, descriptions: Descriptions) -> None:
        self._db = db
        self._descriptions = descriptions
        self.catch_up = ReleasedJobs(db, archive, descriptions).catch_up

    def of_job(self, job: Job) -> Steps[Batch | None]:
        """None if it has no names to claim."""
        submission = self._descriptions.get(job.root_id)
        if submission.stored.remake or not (payload := self._descriptions.payload(job)).output_data:
            return None
        self.catch_up()
        batch, namer = Batch(), namer_of(job, submission)
        namer.add_job(batch, job.id, job.position, payload)
        yield from add_survey(self._db, namer.producer(job.id, 1), batch)
        return batch
