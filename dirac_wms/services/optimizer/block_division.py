"""Finds the files of each value, or each node, that is split by files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from dirac_wms import jdl
from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput, TooLarge
from dirac_wms.core.limits import CAMPAIGN_FILES
from dirac_wms.core.states import State
from dirac_wms.jdl.syntax.source import brief
from dirac_wms.services.common.steps import Steps
from dirac_wms.services.data.file_search import readable_by, scan_files
from dirac_wms.services.data.input_patterns import input_versions
from dirac_wms.services.data.input_patterns.patterns import Patterns, Resolution
from dirac_wms.services.data.output_names.naming import Namer
from dirac_wms.services.data.output_names.output_listing import TRIAL_ID
from dirac_wms.services.data.pattern_sets import PatternSet, clean_all
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.submission import Submission

Groups = list[list[str]]


@dataclass(slots=True)
class BlockDivision:
    """A node's files may be those that earlier nodes are to write, whose names are known in advance."""

    db: JobDb
    patterns: Patterns
    parent: Job
    submission: Submission
    description: jdl.Combined
    grouped: Callable[[jdl.Description, Sequence[str]], Steps[Groups]]
    _groups: dict[int, Groups] = field(default_factory=dict)  # by block
    _resolved: dict[object, Resolution] = field(default_factory=dict)

    def run(self) -> Steps[tuple[Groups, list[int], Resolution]]:
        """By position the groups, which are empty in other blocks, and by block how many subjobs it has."""
        description, files = self.description, 0
        version = self.db.read(input_versions.present_version)
        for number in description.suppliers:
            whose = f"for the {description.noun} {brief(description.names[number])}"
            try:
                obstacle, names, _ = yield from self._files(number)
                if obstacle:
                    reason = f"{obstacle.reason} ({whose})"
                    return [], [], Resolution(obstacle._replace(reason=reason))
                self._groups[number] = yield from self.grouped(description.blocks[number][0], names)
            except BadInput as error:
                raise type(error)(f"{error.message} ({whose})", **error.details) from None
            if (files := files + len(names)) > CAMPAIGN_FILES:
                raise TooLarge(f"the {description.noun}s are split over more than {CAMPAIGN_FILES:,} files")
        by_block = [self._groups.get(b.number) or [[]] * len(b.leaves) for b in description.layout.blocks]
        groups = [group for some in by_block for group in some]
        return groups, list(map(len, by_block)), Resolution(None, (), version)

    def _files(self, number: int) -> Steps[Resolution]:
        part = self.description.blocks[number][0]
        reader = replace(self.parent, position=self.description.layout.blocks[number].leaves.start)
        written = yield from clean_all(part.file_split.input_data)
        made = yield from self._made_for(number, written)
        names: dict[str, None] = {}
        for is_made, run in groupby(written, made.__contains__):
            entries = list(run)
            found = yield from (self._own(reader, entries, made) if is_made else self._other(reader, entries))
            if found.obstacle:
                return found
            names |= dict.fromkeys(found.names)
        return Resolution(None, list(names))

    def _other(self, reader: Job, written: list[str]) -> Steps[Resolution]:
        """Blocks that ask for the same get the very same files."""
        part = self.submission.part(reader)
        key = (tuple(written), part.file_split.query)
        # With these two, resolving also looks at the block's old results.
        if key not in self._resolved or (part.replaces_output and part.file_split.query):
            found = yield from self.patterns.resolve(reader, self.submission, written, CAMPAIGN_FILES)
            if found.obstacle:
                return found
            self._resolved.setdefault(key, found)
        return self._resolved[key]

    def _own(self, reader: Job, written: list[str], made: dict[str, list[str]]) -> Steps[Resolution]:
        """Beside the earlier nodes' files a pattern may match none, since those could be the same work."""
        names = [name for entry in written for name in made[entry]]
        patterns, known = list(filter(logical_names.is_pattern, written)), set(names)
        obstacle = yield from self.patterns.obstacle(reader, self.submission, patterns)
        # A gap that an earlier submission has left in these names is this one's to fill.
        if obstacle and obstacle.state is State.READY:
            return Resolution(obstacle)

        def refuse(name: str, matching: list[str]) -> None:
            if name not in known:
                raise BadInput(
                    f"the input {matching[0]} matches both {name} and what an earlier node is to write: "
                    "narrow the pattern, or remove that file with `data rm`"
                )

        which, wanted = readable_by(reader.owner, reader.owner_group), (yield from PatternSet.of(patterns))
        yield from scan_files(self.db.read, wanted, which, lambda row, matching: refuse(row.name, matching))
        return Resolution(None, names)

    def _made_for(self, number: int, written: Sequence[str]) -> Steps[dict[str, list[str]]]:
        """For those entries that match what earlier nodes are to write, these names in order."""
        made: dict[str, list[str]] = {}
        if not (suppliers := self.description.suppliers[number]):
            return made
        wanted = yield from PatternSet.of(written)
        for supplier in suppliers:
            kinds: dict[str, set[bool]] = {}
            for name, is_merged in (yield from self._names_of(supplier)):
                for entry in (yield from wanted.overlapping(name)):
                    made.setdefault(entry, []).append(name)
                    kinds.setdefault(entry, set()).add(is_merged)
            for entry in (entry for entry, found in kinds.items() if len(found) > 1):
                raise BadInput(
                    f"the input {entry} matches both the merged file of {self.description.names[supplier]} "
                    "and its parts, which would count twice: narrow the pattern to one or the other"
                )
        return {entry: sorted(names) for entry, names in made.items()}

    def _names_of(self, number: int) -> Steps[list[tuple[str, bool]]]:
        """Each with whether a merge writes it. Globs are left out, since no pattern may meet one."""
        part, start = self.description.blocks[number]
        groups = self._groups.get(number, [])
        if groups:
            part = part.resized(len(groups))
        namer = Namer(self.parent.owner, self.parent.owner_group, self.parent.id, part)
        jobs = (
            [(TRIAL_ID, start, part.payload(start, TRIAL_ID))]
            if part.node_names
            else namer.payloads(namer.producer(TRIAL_ID, part.layout.total), groups)
        )
        found = []
        for job_id, index, payload in jobs:
            names = (n for n in namer.names(job_id, index, payload) if not logical_names.is_pattern(n))
            found += [(name, index >= (part.count or 1)) for name in names]
            yield 5 * len(payload.output_data)
        return found
