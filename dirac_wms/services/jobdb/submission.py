"""A submission's JDL and inputs as they are stored, and what its parsed description says of one job."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec

from dirac_wms import jdl
from dirac_wms.core.campaigns.merging import Layout
from dirac_wms.core.campaigns.splitting import Extension
from dirac_wms.core.spec import Needs, Payload
from dirac_wms.services.jobdb.jobs import Job, decode_changes
from dirac_wms.services.jobdb.remake_record import RemakeRecord


class Mend(msgspec.Struct, frozen=True):
    """What sets a later version of a submission's program apart."""

    version: int
    is_of_merge: bool  # nothing changed but the merge's program
    # For an archive that was packed anew with the same files, the one that first had them.
    same_archives: dict[str, str]
    changed: list[str]  # the first attributes and files
    request: str  # the hash of the request id that made it


class Stored(msgspec.Struct, frozen=True):
    text: str
    dialect: str
    file_name: str
    inputs: dict[str, str]
    count: int = 0  # of a split by events, which depends on the CEs that were known at the time
    remake: RemakeRecord | None = msgspec.field(default=None, name="stand_in")  # as the release stored it
    edition: int = 1  # of the JDL language
    extension: Extension | None = None
    mend: Mend | None = None
    counts: tuple[int, ...] = ()  # like `count`, for each block of a combined campaign

    @property
    def version(self) -> int:
        return self.mend.version if self.mend else 1


@dataclass(frozen=True)
class Submission:
    stored: Stored
    description: jdl.Description

    def needs(self, job: Job, also: tuple[str, ...] = ()) -> Needs:
        """What the JDL and `modify` ask for, with the attributes in `also`. The Optimizer adds the rest."""
        changes = decode_changes(job.changes)
        if job.is_merge:
            return self.part(job).merge_needs(changes, also)
        needs = self.description.needs(job.position, changes, also)
        return replace(needs, pilot_level=self.stored.remake.pilot_level) if self.stored.remake else needs

    def is_final_merge(self, job: Job) -> bool:
        return job.is_merge and self.merge_tree.is_final_merge(job.position)

    def part(self, job: Job) -> jdl.Description:
        """That of its value or its node. Ask this for a subjob's or a merge's kind, merge and file_split."""
        return self.description.at(job.position)[0]

    def index(self, job: Job) -> int:
        """Of a subjob, among those that one final merge would take."""
        return self.description.first_index + self.description.at(job.position)[1]

    def earlier_parts(self, job: Job) -> tuple[int, ...]:
        """For the final merge of an extension, the parents whose subjobs it takes before its own."""
        extension = self.description.extension
        return extension.earlier if extension and self.is_final_merge(job) else ()

    def prints_data(self, job: Job, payload: Payload) -> bool:
        """Whether the merge takes this subjob's standard output for a file like any other."""
        return self.stored.edition > 1 and self.part(job).merge_job.prints_data(
            posixpath.normpath(payload.stdout)
        )

    @cached_property
    def merge_tree(self) -> Layout:
        return self.description.layout

    @cached_property
    def _before(self) -> dict[int, list[range]]:
        found = defaultdict(list)
        for before, after in self.description.edges:
            found[after].append(range(before, before + 1))
        return dict(found)

    @cached_property
    def _after(self) -> dict[int, list[range]]:
        """By the first position of a node's results, the subjobs of the nodes that wait for it."""
        description, found = self.description, defaultdict(list)
        if isinstance(description, jdl.Combined):
            nodes = [block.leaves for block in description.layout.blocks if block.leaves]
        else:
            nodes = [range(position, position + 1) for position in self._before]
        for node in nodes:
            for results in self.awaited(node.start):
                found[results.start].append(node)
        return dict(found)

    def awaiting(self, position: int) -> Sequence[range]:
        """The reverse of `awaited`."""
        if not self._after or not isinstance(self.description, jdl.Combined):
            return self._after.get(position, ())
        results = self.merge_tree.block(position).results
        return self._after.get(results.start, ()) if position in results else ()

    def awaited(self, position: int) -> Sequence[range]:
        """For each node that this job waits for, the positions of the jobs that must have succeeded."""
        if isinstance(self.description, jdl.Combined):
            return self.description.awaited(position)
        return self._before.get(position, ())
