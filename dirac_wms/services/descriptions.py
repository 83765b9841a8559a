"""Each submission's JDL and inputs, stored once and kept parsed while it is in use."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core import logical_names
from dirac_wms.core.limits import JDL_BYTES, MB
from dirac_wms.core.merging import MergeTree
from dirac_wms.core.spec import Needs, Payload
from dirac_wms.db.database import Database, Transaction, chunks
from dirac_wms.db.tables import descriptions, jobs
from dirac_wms.services.cache import Cache
from dirac_wms.services.jobs import Job, decode_changes
from dirac_wms.services.ledger import JobDb
from dirac_wms.services.stand_in import StandIn

T = TypeVar("T")

# The sections of the table.
_JDL, _MATCHED_FILES, _GROUP_COUNT, _FIRST_GROUPS = range(4)
_GROUPS_A_SECTION = 250
_SELECT = (
    sa.select(descriptions.c.data)
    .where(descriptions.c.job_id == sa.bindparam("job"), descriptions.c.section == sa.bindparam("section"))
    .order_by(descriptions.c.part)
)
_JOB = sa.select(jobs.c.id).where(jobs.c.id == sa.bindparam("job"))
# What a parsed description costs beyond its text, in bytes of text.
_OVERHEAD = 8000

Sections = dict[int, bytes]


class Stored(msgspec.Struct, frozen=True):
    text: str
    dialect: str
    file_name: str
    inputs: dict[str, str]
    count: int = 0  # of a split by events, which depends on the CEs that were known at the time
    stand_in: StandIn | None = None


@dataclass(frozen=True)
class Submission:
    stored: Stored
    description: jdl.Description

    def needs(self, job: Job, also: tuple[str, ...] = ()) -> Needs:
        """What the JDL and `modify` ask for, with the attributes in `also`. The Sorter adds the rest."""
        changes = decode_changes(job.changes)
        if job.is_merge:
            return self.description.merge_needs(changes, also)
        return self.description.needs(job.position, changes, also)

    def is_final_merge(self, job: Job) -> bool:
        merge, leaves = self.description.merge, self.description.count or 1
        return (
            job.is_merge and merge is not None and job.position == MergeTree(leaves, merge.fan_in).total - 1
        )

    @cached_property
    def predecessors(self) -> dict[int, list[int]]:
        """By position, the nodes of a DAG that must finish first."""
        found = defaultdict(list)
        for before, after in self.description.edges:
            found[after].append(before)
        return dict(found)


def _pack(value: object) -> bytes:
    return zlib.compress(msgspec.json.encode(value), 1)


def pack_jdl(stored: Stored) -> Sections:
    return {_JDL: _pack(stored)}


def pack_groups(groups: Sequence[list[str]]) -> Sections:
    parts = enumerate(chunks(groups, _GROUPS_A_SECTION), _FIRST_GROUPS)
    return {_GROUP_COUNT: _pack(len(groups))} | {section: _pack(some) for section, some in parts}


def save_sections(tx: Transaction, by_job: Mapping[int, Sections]) -> None:
    rows = [
        (job_id, section, part, packed[start : start + MB])
        for job_id, sections in by_job.items()
        for section, packed in sections.items()
        for part, start in enumerate(range(0, len(packed), MB))
    ]
    # PyMySQL keeps each statement to about 1 MB, or to one row.
    tx.insert(descriptions, rows)


class Descriptions:
    """Parsing can take seconds, so call these outside any transaction."""

    def __init__(self, db: JobDb, archive: Database, merge_recipes: Mapping[str, str]) -> None:
        self._db = db
        self._archive = archive
        self._recipes = {job_type.lower(): recipe for job_type, recipe in merge_recipes.items()}
        self._cache: Cache[int, Submission] = Cache(2 * JDL_BYTES)
        self._groups: Cache[tuple[int, int], list[list[str]]] = Cache(200_000)

    def get(self, root_id: int) -> Submission:
        submission = self._cache.get(root_id)
        if not submission:
            stored = self.stored(root_id)
            description = jdl.parse(stored.text, stored.file_name, stored.dialect)
            description = description.resized(stored.count) if stored.count else description
            submission = self.remember(root_id, Submission(stored, description))
        uncounted = submission.description.kind == "files" and not submission.stored.count
        if uncounted and (count := self._read(root_id, _GROUP_COUNT, int)):
            stored = msgspec.structs.replace(submission.stored, count=count)
            return self.remember(root_id, Submission(stored, submission.description.resized(count)))
        return submission

    def stored(self, root_id: int) -> Stored:
        """As it was submitted, and not parsed."""
        stored = self._read(root_id, _JDL, Stored)
        if not stored:
            raise LookupError(f"job {root_id} has no description")
        return stored

    def remember(self, root_id: int, submission: Submission) -> Submission:
        weight = len(submission.stored.text) + 20 * len(submission.stored.inputs) + _OVERHEAD
        return self._cache.put(root_id, submission, weight)

    def payload(self, job: Job) -> Payload:
        submission = self.get(job.root_id)
        if submission.stored.stand_in:
            return submission.stored.stand_in.payload
        description = submission.description
        if job.is_merge:
            payload = description.merge_payload(job.id)
            # What the merges below the final one make is only its input.
            return payload if submission.is_final_merge(job) else replace(payload, output_data=())
        group = self.group(job.parent_id, job.position) if description.kind == "files" else None
        return description.payload(job.position, job.id, group)

    def recipe(self, merge: Job) -> str:
        return self._recipes.get(merge.job_type.lower(), "")

    def input_data(self, job: Job, payload: Payload) -> list[str] | None:
        """The job's files, each once. None while its patterns haven't been resolved."""
        written = [logical_names.clean(name, patterns=True) for name in payload.input_data]
        if any(map(logical_names.is_pattern, written)):
            return self._read(job.id, _MATCHED_FILES, list[str])
        return list(dict.fromkeys(written))

    def group(self, parent_id: int, position: int) -> list[str]:
        """The files of one subjob of a split by files."""
        section, index = divmod(position, _GROUPS_A_SECTION)
        groups = self._groups.get((parent_id, section))
        if not groups:
            groups = self._read(parent_id, _FIRST_GROUPS + section, list[list[str]]) or []
            self._groups.put((parent_id, section), groups, sum(map(len, groups)))
        return groups[index]

    def fix_matched_files(self, job_id: int, names: list[str]) -> list[str]:
        """The first list stands, so that every attempt reads the same files."""
        sections = {_MATCHED_FILES: _pack(names)}

        def save(tx: Transaction) -> None:
            if not tx.row(_SELECT, job=job_id, section=_MATCHED_FILES):
                save_sections(tx, {job_id: sections})

        self._db.write(save)
        return self._read(job_id, _MATCHED_FILES, list[str]) or []

    def _read(self, job_id: int, section: int, kind: type[T]) -> T | None:
        def read(tx: Transaction) -> Sequence[Any] | None:
            parts = tx.rows(_SELECT, job=job_id, section=section)
            return parts if parts or tx.row(_JOB, job=job_id) else None

        parts = self._db.read(read)
        if parts is None:
            parts = self._archive.read(read) or []
        packed = b"".join(part.data for part in parts)
        return msgspec.json.decode(zlib.decompress(packed), type=kind) if parts else None
