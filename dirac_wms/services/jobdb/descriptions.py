"""Each submission's JDL and inputs, stored once and kept parsed while it is in use."""

import contextlib
import re
import zlib
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import replace
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core import logical_names
from dirac_wms.core.campaigns.splitting import Cut, EventRange
from dirac_wms.core.errors import Unavailable
from dirac_wms.core.limits import JDL_BYTES, SUBJOBS
from dirac_wms.core.metadata import Metadata
from dirac_wms.core.pacing import LARGE_STEPS, Pacer, TooManySteps, at_most, present_meter
from dirac_wms.core.spec import MergeRule, Payload
from dirac_wms.core.urgency import is_urgent
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.tables import descriptions, jobs
from dirac_wms.jdl.subjobs.expansion import EventDivision
from dirac_wms.jdl.subjobs.merging import local_names
from dirac_wms.services.common.cache import Cache
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb import job_metadata
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.large_descriptions import Key, LargeDescriptions
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.sample_gaps import GAPS
from dirac_wms.services.jobdb.sections import (
    CUT,
    FIRST_GROUPS,
    GROUP_COUNT,
    GROUPS_A_SECTION,
    MATCHED_FILES,
    MERGE_SEQUENCE,
    SELECT_SECTION,
    pack,
    save_sections,
    section_of,
)
from dirac_wms.services.jobdb.submission import Stored, Submission
from dirac_wms.wire.staging import Merge, recipe_for

T = TypeVar("T")

_JOB = sa.select(jobs.c.owner).where(jobs.c.id == sa.bindparam("job"))
# A key of `merge_recipes` with one of these is for files, and not only for a JobType.
_FILE_PATTERN = re.compile(r"[*?\[.]")
_LEFT_NAMED = 100
# What a parsed description costs beyond its text, in bytes of text.
_OVERHEAD = 8000
# A description that is longer, or takes over LARGE_STEPS, is never parsed by a thread that owners share.
LARGE_CHARACTERS = 100_000
# How often a duty asks whether one has been parsed.
PARSING_POLL_SECONDS = 0.1
_GLANCE_SECONDS = 0.005


def with_count(description: jdl.Description, count: int | list[int]) -> jdl.Description:
    if isinstance(count, int):
        return description.resized(count)
    assert isinstance(description, jdl.Combined)
    return description.with_counts(count)


def _without_withdrawn(job: Job, names: list[str]) -> list[str]:
    gone = set(job.learning.withdrawn)
    return [name for name in names if name not in gone] if gone else names


class NotParsed(Unavailable):
    """Raised in a thread that owners or pilots share, where waiting for the parse would block them all."""


def _memory_bytes(submission: Submission) -> int:
    description = submission.description
    return 8 * len(submission.stored.text) + max(
        3000 * len(description.node_names), 40 * description.parse_steps
    )


class Descriptions:
    """Parsing can take seconds. Call these outside any transaction, and in a shared thread if `is_ready`."""

    def __init__(self, db: JobDb, archive: Database, settings: ServerSettings, pacer: Pacer) -> None:
        self._db = db
        self._archive = archive
        self._settings = settings
        self._cache: Cache[Key, Submission] = Cache(2 * JDL_BYTES)
        self._large = LargeDescriptions(
            pacer, lambda key: self.parse(key[0], self.stored(*key)), _memory_bytes
        )
        self.drop_unused = self._large.drop_unused
        self._large_owners: Cache[Key, str] = Cache(100_000)
        self._sequences: Cache[int, dict[int, int]] = Cache(2 * SUBJOBS)
        self._groups: Cache[tuple[int, int], list[list[str]]] = Cache(200_000)

    def of(self, job: Job) -> Submission:
        """With the job's own version of the program."""
        return self.get(job.root_id, job.version)

    def get(self, root_id: int, version: int = 1) -> Submission:
        """A version never changes, and all of them have the same split, inputs and output names."""
        found = self._find(root_id, version)
        while not isinstance(found, Submission):
            parsing = self._large.load((root_id, version), found)
            meter = present_meter()
            if (is_urgent() or (meter and not meter.may_wait)) and not parsing.done():
                raise NotParsed(f"the JDL of job {root_id} is being read: try again")
            parsed = parsing.result()
            found = self._find(root_id, version) if self._is_stale(root_id, parsed) else parsed
        return found

    def is_ready(self, root_id: int, version: int = 1) -> bool:
        """Whether `get` would end at once, with a result or an error. If not, it will be in time."""
        if version > 1 and not self.is_ready(root_id):
            return False
        try:
            found = self._find(root_id, version)
        except Unavailable:
            raise
        except Exception:
            return True
        if not isinstance(found, Submission) and self._large.has_room(found):
            self._large.load((root_id, version), found)
        return isinstance(found, Submission)

    def resized(self, root_id: int, count: int | list[int]) -> Generator[None, None, jdl.Description]:
        """With so many subjobs, or so many in each block. It yields until a large one's is ready."""
        description = self.get(root_id).description
        if not (owner := self._large_owners.get((root_id, 1))):
            return with_count(description, count)
        resizing = self._large.run(owner, lambda: with_count(description, count))
        while wait([resizing], _GLANCE_SECONDS).not_done:
            yield
        return resizing.result()

    def _find(self, root_id: int, version: int) -> Submission | str:
        """The submission or, if it would take long to have, its owner."""
        known = self._cache.get(key := (root_id, version))
        if not known and (parsing := self._large.find(key)) and parsing.done():
            if error := parsing.exception():
                raise error.with_traceback(None)
            known = parsing.result()
        if known and not self._is_stale(root_id, known):
            return known
        if owner := self._large_owners.get(key):
            if known:
                self._large.forget(key)
            return owner
        stored = self.stored(root_id, version)
        if len(stored.text) <= LARGE_CHARACTERS:
            with contextlib.suppress(TooManySteps), at_most(LARGE_STEPS):
                return self._keep(root_id, self.parse(root_id, stored))
        self._cache.drop(key)
        return self._large_owners.put(key, self._rows(root_id, _JOB, job=root_id)[0].owner)

    def _is_stale(self, root_id: int, submission: Submission) -> bool:
        return bool(self._new_cut(root_id, submission.description) or self._new_count(root_id, submission))

    def _new_cut(self, root_id: int, description: jdl.Description) -> Cut | None:
        """Of a split that was being measured, and has gained subjobs since it was parsed."""
        if description.count or not description.is_measured:
            return None
        cut = self._read(root_id, CUT, Cut)
        return None if cut == description.events.cut else cut

    def _new_count(self, root_id: int, submission: Submission) -> int | list[int] | None:
        """Of a split by files, or a campaign that grows, whose count has been fixed since it was parsed."""
        description = submission.description
        if isinstance(description, jdl.Combined):
            return None if description.count else self._read(root_id, GROUP_COUNT, list[int])
        is_uncounted = (description.kind == "files" or description.room) and not submission.stored.count
        is_uncounted = is_uncounted and not description.is_measured
        return self._read(root_id, GROUP_COUNT, int) if is_uncounted else None

    def parse(self, root_id: int, stored: Stored) -> Submission:
        description = jdl.parse(stored.text, stored.file_name, stored.dialect, stored.edition)
        if description.kind == "events":
            # Whether it has any events left to measure depends on its own number of them.
            description = description.divided(EventDivision(None, stored.extension))
            if cut := self._new_cut(root_id, description):
                description = description.divided(EventDivision(cut, stored.extension))
        count = self._new_count(root_id, Submission(stored, description))
        if isinstance(description, jdl.Combined):
            counts = count if isinstance(count, list) else stored.counts
            return Submission(stored, description.with_counts(counts) if counts else description)
        if isinstance(count, int) and count:
            stored = msgspec.structs.replace(stored, count=count)
        return Submission(stored, description.resized(stored.count) if stored.count else description)

    def stored(self, root_id: int, version: int = 1) -> Stored:
        """As it was submitted, and not parsed."""
        stored = self._read(root_id, section_of(version), Stored)
        if not stored:
            raise LookupError(f"job {root_id} has no description")
        return stored

    def remember(self, job: Job, submission: Submission) -> None:
        if len(submission.stored.text) > LARGE_CHARACTERS or submission.description.parse_steps > LARGE_STEPS:
            self._large.put((job.id, 1), self._large_owners.put((job.id, 1), job.owner), submission)
        else:
            self._keep(job.id, submission)

    def _keep(self, root_id: int, submission: Submission) -> Submission:
        weight = _memory_bytes(submission) // 8 + 20 * len(submission.stored.inputs) + _OVERHEAD
        return self._cache.put((root_id, submission.stored.version), submission, weight)

    def payload(self, job: Job) -> Payload:
        submission = self.of(job)
        if submission.stored.remake:
            return submission.stored.remake.payload
        description = submission.description
        if job.is_merge:
            return self._merge_payload(job, submission)
        group = self.group(job.parent_id, job.position) if submission.part(job).kind == "files" else None
        whole = description.payload(job.position, job.id, group)
        if not (group and job.learned and (rest := _without_withdrawn(job, group))) or rest == group:
            return whole
        # Its output stays where later stages know it.
        cut = description.payload(job.position, job.id, rest)
        return replace(cut, output_path=whole.output_path, output_subfolder=whole.output_subfolder)

    def merge_order(self, job: Job, payload: Payload | None = None) -> Merge:
        """What a merge is told beyond its command and its files."""
        submission = self.get(job.root_id)
        merge, is_lower = submission.part(job).merge_job, not submission.is_final_merge(job)
        order: Merge = {
            "collect": not merge.names_outputs or (is_lower and not merge.has_program),
            "max_bytes": self._settings.max_file_bytes,
            "is_lower": is_lower,
            "is_associative": merge.is_associative,
            "has_outputs": merge.has_outputs,
            "subjobs": len(submission.merge_tree.leaves(job.position)),
        }
        if not is_lower:
            order["subjobs"] += submission.description.first_index
        if not merge.has_program:
            order |= self._recipes(job.job_type)
            if self.leaves_data(submission.part(job), job.job_type):
                order["left"] = merge.subjob_data[:_LEFT_NAMED]
        return order

    def leaves_data(self, description: jdl.Description, job_type: str) -> bool:
        """The built-in merge leaves catalogue files where they are, unless its own output goes there too."""
        merge, recipes = description.merge_job, self._recipes(job_type)
        if merge.has_program or "OutputData" in merge.fields:
            return False
        return not any(recipe_for(recipes, name) for name in merge.subjob_data)

    def _recipes(self, job_type: str) -> Merge:
        recipes = self._settings.merge_recipes.items()
        return {
            "recipes": [(key, recipe) for key, recipe in recipes if _FILE_PATTERN.search(key)],
            "recipe": next((recipe for key, recipe in recipes if key.lower() == job_type.lower()), ""),
        }

    def is_in_merged_result(self, parent_id: int, position: int, is_merge: bool) -> bool:
        """Whether that holds a subjob's whole output. A program may have read just a part of it."""
        merge = self.get(parent_id).description.at(position)[0].merge_job
        return is_merge or not (merge.has_program or merge.names_outputs)

    def _merge_payload(self, job: Job, submission: Submission) -> Payload:
        merge = submission.part(job).merge_job
        payload = merge.payload(job.id, self._events_under(job, submission))
        if isinstance(submission.description, jdl.Combined):
            payload = submission.description.with_positions(payload)
        if not merge.has_program and submission.prints_data(job, payload):
            # The merged file takes that name.
            payload = replace(
                payload,
                stdout="std.out",
                stderr="std.err" if payload.stderr == payload.stdout else payload.stderr,
            )
        if submission.is_final_merge(job):
            return payload
        # What the merges below the final one make is only its input.
        outputs = (*payload.output_sandbox, *local_names(payload.output_data)) if merge.has_program else ()
        return replace(payload, output_sandbox=outputs, output_data=())

    def _events_under(self, job: Job, submission: Submission) -> EventRange | None:
        """The first event that a merge is given, and how many there are without the gaps."""
        merge = submission.part(job).merge_job
        if not merge.events:
            return None
        if earlier := submission.earlier_parts(job):
            return self._events_of_sample(merge.events.sample, (*earlier, job.root_id), merge.rule)
        leaves, first_id = submission.merge_tree.leaves(job.position), job.id - job.position
        gaps: set[int] = set()
        if merge.rule.min_success_fraction < 1:
            ends = {"first": first_id + leaves[0], "last": first_id + leaves[-1]}
            gaps = {row.position for row in self._rows(job.id, GAPS, **ends)}
        start = submission.merge_tree.block(job.position).leaves.start
        leaves, gaps = range(leaves.start - start, leaves.stop - start), {gap - start for gap in gaps}
        range_of = merge.events.range_of
        first, last = range_of(leaves[0]), range_of(leaves[-1])
        events = last.first + last.events - first.first - sum(range_of(gap).events for gap in gaps)
        return EventRange(range_of(next((n for n in leaves if n not in gaps), leaves[0])).first, events)

    def _events_of_sample(self, sample: EventRange, parts: Sequence[int], rule: MergeRule) -> EventRange:
        first, events = sample
        for part in parts if rule.min_success_fraction < 1 else ():
            description = self.get(part).description
            rows = self._rows(part, GAPS, first=part + 1, last=part + (description.count or 0))
            for gap in sorted(description.events.range_of(row.position) for row in rows):
                first, events = first + gap.events * (gap.first == first), events - gap.events
        return EventRange(first, events)

    def input_data(self, job: Job, payload: Payload) -> list[str] | None:
        """The job's files, each once. None while its patterns or its query haven't been resolved."""
        names = self._listed(job, payload)
        return names and _without_withdrawn(job, names)

    def listed_input(self, job: Job, payload: Payload | None = None) -> list[str] | None:
        """As `input_data`, with the files that have been withdrawn."""
        if not payload or job.learning.withdrawn:
            payload = self.payload(replace(job, learned=None))
        return self._listed(job, payload)

    def _listed(self, job: Job, payload: Payload) -> list[str] | None:
        written = [logical_names.clean(name, patterns=True) for name in payload.input_data]
        if payload.input_query or any(map(logical_names.is_pattern, written)):
            return self._read(self._list_holder(job), MATCHED_FILES, list[str])
        return list(dict.fromkeys(written))

    def output_metadata(self, job: Job) -> Metadata:
        """What its last attempt that stored any output gave that."""
        rows = self._rows(job.id, job_metadata.SELECT, job=job.id, side=job_metadata.Side.OUTPUT.value)
        return job_metadata.decode(rows[0].data if rows else None)

    def group(self, parent_id: int, position: int) -> list[str]:
        """The files of one subjob of a split by files."""
        holder, (section, index) = parent_id, divmod(position, GROUPS_A_SECTION)
        if self.get(parent_id).description.room:
            holder, section, index = parent_id + 1 + position, 0, 0
        groups = self._groups.get((holder, section))
        if not groups:
            groups = self._read(holder, FIRST_GROUPS + section, list[list[str]]) or []
            self._groups.put((holder, section), groups, sum(map(len, groups)))
        return groups[index]

    def merge_places(self, merge: Job) -> Mapping[int, int]:
        """By position and in the merge's order, each subjob's place there. Empty if that is its index."""
        if not self.get(merge.root_id).description.is_open_ended:
            return {}
        if not (places := self._sequences.get(merge.root_id)):
            positions = self._read(merge.root_id, MERGE_SEQUENCE, list[int]) or []
            places = {position: place for place, position in enumerate(positions)}
            self._sequences.put(merge.root_id, places, len(places) + 1)
        return places

    def fix_matched_files(self, job: Job, names: list[str]) -> list[str]:
        """The first list stands, so that every attempt reads the same files."""
        job_id, sections = self._list_holder(job), {MATCHED_FILES: pack(names)}

        def save(tx: Transaction) -> None:
            if not tx.row(SELECT_SECTION, job=job_id, section=MATCHED_FILES):
                save_sections(tx, {job_id: sections})

        self._db.write(save)
        return self._read(job_id, MATCHED_FILES, list[str]) or []

    def replace_matched_files(self, job: Job, names: list[str]) -> None:
        """For when a redo has sent back all that read the list."""
        job_id, this = self._list_holder(job), descriptions.c.section == MATCHED_FILES

        def save(tx: Transaction) -> None:
            tx.execute(descriptions.delete().where(descriptions.c.job_id == job_id, this))
            save_sections(tx, {job_id: {MATCHED_FILES: pack(names)}})

        self._db.write(save)

    def _list_holder(self, job: Job) -> int:
        """Subjobs with the same patterns share their parent's list, so that they all read the same files."""
        submission = self.get(job.root_id)
        description = submission.part(job)
        if description.node_names or description.kind == "files" or submission.stored.edition == 1:
            return job.id
        fields = description.fields(0)
        varies = any(fields[key].slots for key in ("InputData", "InputDataQuery") if key in fields)
        if description is not submission.description and not varies:
            # Another value or node has other patterns, so the block's first subjob keeps its list.
            return job.id - job.position + submission.merge_tree.block(job.position).leaves.start
        extension = description.extension
        return job.id if varies else extension.earlier[0] if extension else job.root_id

    def _read(self, job_id: int, section: int, kind: type[T]) -> T | None:
        parts = self._rows(job_id, SELECT_SECTION, job=job_id, section=section)
        packed = b"".join(part.data for part in parts)
        return msgspec.json.decode(zlib.decompress(packed), type=kind) if parts else None

    def _rows(self, job_id: int, query: sa.Select[Any], **values: object) -> Sequence[Any]:
        """From the database that has this job."""

        def read(tx: Transaction) -> Sequence[Any] | None:
            rows = tx.rows(query, **values)
            return rows if rows or tx.row(_JOB, job=job_id) else None

        rows = self._db.read(read)
        if rows is None:
            rows = self._archive.read(read)
        return rows or []
