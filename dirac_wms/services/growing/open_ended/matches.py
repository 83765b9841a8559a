"""Which of the catalogue's files an open-ended campaign may take."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import catalogue, lineage
from dirac_wms.jdl.classads.metadata_query import Query, parse_query
from dirac_wms.services.common.steps import Read, Steps, read_chunks
from dirac_wms.services.data.file_search import readable_by, scan_files
from dirac_wms.services.data.input_patterns.pending_inputs import Suppliers
from dirac_wms.services.data.metadata.search import named_matches, scan_matches
from dirac_wms.services.data.output_names.outdated import replacements
from dirac_wms.services.data.output_names.producers import load_producers, originals
from dirac_wms.services.data.pattern_sets import PatternSet, clean_all
from dirac_wms.services.data.replicas import DataFile, files_named
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.submission import Submission

# Through how many stages a file is followed back, to see whether it comes from the campaign's own output.
_STAGES = 20
_SUPPLIED_BY = (
    sa.select(lineage.c.job_id, catalogue.c.job_id)
    .join_from(lineage, catalogue, catalogue.c.name == lineage.c.name)
    .where(lineage.c.job_id.in_(KEYS), lineage.c.direction == "read", catalogue.c.job_id != 0)
    .distinct()
)


@dataclass(frozen=True, slots=True)
class Matches:
    read: Read
    parent: Job
    written: Sequence[str]
    patterns: PatternSet
    query: Query | None

    @classmethod
    def of(cls, read: Read, parent: Job, submission: Submission) -> Steps["Matches"]:
        split = submission.description.file_split
        written = yield from clean_all(split.input_data)
        query = parse_query(split.query) if split.query else None
        return cls(read, parent, written, (yield from PatternSet.of(written)), query)

    @property
    def folders(self) -> list[str]:
        """A change of any match signals one of these."""
        return sorted({logical_names.folder(each.start) for each in self.patterns.ranges})

    def scan(self) -> Steps[list[str]]:
        """The names of all that `among` would give, and perhaps more."""
        names: list[str] = []

        def note(row: Any, _: object) -> None:
            names.append(row.name)

        which = readable_by(self.parent.owner, self.parent.owner_group)
        if self.query:
            yield from scan_matches(self.read, self.patterns, which, self.query, note)
        else:
            yield from scan_files(self.read, self.patterns, which, note)
        return names

    def matching(self, names: Iterable[str]) -> Steps[list[str]]:
        """By their names alone."""
        found = []
        for name in names:
            if (yield from self.patterns.overlapping(name)):
                found.append(name)
        return found

    def among(self, names: Sequence[str]) -> Steps[dict[str, DataFile]]:
        """Of names that the patterns match."""
        if self.query:
            which = readable_by(self.parent.owner, self.parent.owner_group)
            names = [row.name for row in (yield from named_matches(self.read, names, which, self.query))]
        return {file.name: file for file in (yield from read_chunks(self.read, self._fit, names))}

    def _fit(self, tx: Transaction, names: Sequence[str]) -> list[DataFile]:
        parent = self.parent
        # What takes the place of such a file may have another name, and both would then count.
        doomed = {each.name for each in Suppliers(tx, parent).judged(replacements(tx, names))}
        files = [
            file
            for file in files_named(tx, names).values()
            if file.readable_by(parent.owner, parent.owner_group) and file.name not in doomed
        ]
        own = self._own_descendants(tx, {file.job_id for file in files} - {0})
        return [file for file in files if file.job_id not in own]

    def _own_descendants(self, tx: Transaction, makers: set[int]) -> set[int]:
        """Those that are the campaign's jobs, or that worked on what came from its output."""
        producer = load_producers(tx, [self.parent.id] if makers else []).get(self.parent.id)
        if not producer:
            return set()
        found: set[int] = set()
        leads_to = {job_id: {job_id} for job_id in makers}
        for _ in range(_STAGES):
            for job_id, original in originals(tx, leads_to).items():
                if producer.has(original):
                    found |= leads_to.pop(job_id)
            earlier: dict[int, set[int]] = {}
            for job_id, supplier_id in tx.rows_in(_SUPPLIED_BY, list(leads_to)):
                earlier.setdefault(supplier_id, set()).update(leads_to[job_id])
            if not (leads_to := earlier):
                break
        return found
