"""Which jobs' files a merge is given, and where they lie in its folder. A replay lays them out alike."""

import posixpath
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from glob import has_magic
from itertools import islice
from typing import NamedTuple

from dirac_wms.db.database import chunks
from dirac_wms.jdl.subjobs.merging import local_names
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.remake_record import Ingredient, Role
from dirac_wms.services.jobdb.submission import Submission

JOBS_A_READ = 200


class Source(NamedTuple):
    """A job whose result stands."""

    job: Job
    attempt: int
    kinds: Container[str]  # of its rows in `files`
    made: Mapping[str, str]  # its catalogue files, with their checksums


class MergeInputs:
    """`look` gives those of some jobs whose results stand, in order."""

    def __init__(
        self, merge: Job, descriptions: Descriptions, look: Callable[[Sequence[int]], Iterable[Source]]
    ) -> None:
        self._merge = merge
        self._descriptions = descriptions
        self._look = look
        self._submission = descriptions.get(merge.root_id)
        self._earlier = {part: descriptions.get(part) for part in self._submission.earlier_parts(merge)}
        self._leaves = self._submission.merge_tree.block(merge.position).leaves
        self._has_program = self._submission.part(merge).merge_job.has_program
        self._places = descriptions.merge_places(merge)
        self.takes_data = not descriptions.merge_order(merge).get("left")

    def sources(self, first_subjob: int = 0) -> Iterator[Source]:
        """In the merge's order, from the subjob that has this place in it."""
        if self._places:
            yield from self._by_place(first_subjob)
            return
        for part, submission in self._earlier.items():
            yield from self._under(part + 1, submission, submission.merge_tree.total - 1, first_subjob)
        merge = self._merge
        yield from self._under(merge.id - merge.position, self._submission, merge.position, first_subjob)

    def subjobs(self, source: Source) -> range:
        """Their indexes among those of the final merge."""
        if self._places:
            return range(place := self._places[source.job.position], place + 1)
        submission = self._earlier.get(source.job.parent_id, self._submission)
        under = submission.merge_tree.leaves(source.job.position)
        shift = submission.description.first_index - self._leaves.start
        return range(under.start + shift, under.stop + shift)

    def _by_place(self, first: int) -> Iterator[Source]:
        first_id, positions = self._merge.id - self._merge.position, islice(self._places, first, None)
        while some := [first_id + position for position in islice(positions, JOBS_A_READ)]:
            yield from sorted(self._look(some), key=lambda source: self._places[source.job.position])

    def _under(
        self, first_id: int, submission: Submission, position: int, first_subjob: int
    ) -> Iterator[Source]:
        passed = max(first_subjob - submission.description.first_index, 0)
        tree = submission.merge_tree
        positions = tree.inputs(position, passed) if passed < len(tree.block(position).leaves) else range(0)
        for some in chunks(range(first_id + positions.start, first_id + positions.stop), JOBS_A_READ):
            for source in self._look(some):
                # Under the first edition a lower merge joined its parts in a way that can't be undone.
                if source.job.is_merge and (
                    "output" not in source.kinds
                    or self._submission.stored.edition < 2
                    or self._is_of_another_program(source.job)
                ):
                    yield from self._under(first_id, submission, source.job.position, first_subjob)
                else:
                    yield source

    def _is_of_another_program(self, lower: Job) -> bool:
        """An earlier part may have been merged before the program was mended."""
        if lower.parent_id not in self._earlier:
            return False
        theirs, own = (self._descriptions.of(job).stored for job in (lower, self._merge))
        return (theirs.text, theirs.inputs) != (own.text, own.inputs)

    def ingredients(self, source: Source) -> Iterator[Ingredient]:
        """Its output archive, its catalogue files and its logs."""
        job, part = source.job, self.subjobs(source).start
        last = self._submission.description.first_index + len(self._leaves) - 1
        folder = f"inputs/{part:0{len(str(last))}}"
        payload = self._descriptions.payload(job)

        def own(kind: str, role: Role, path: str) -> Ingredient:
            return Ingredient(path, role, "", "", job.id, source.attempt, kind, (), part, job.is_merge)

        if "output" in source.kinds:
            yield own("output", "data", folder)
        prints_data = not job.is_merge and self._submission.prints_data(job, payload)
        # A log that is in OutputData too must not come twice.
        logs = [payload.stdout] * prints_data if self._has_program else [payload.stdout, payload.stderr]
        entries = local_names(payload.output_data)
        for name, sha256 in source.made.items() if self.takes_data else ():
            path, made_as = _origin(posixpath.basename(name), entries)
            if path not in map(posixpath.normpath, logs):
                yield Ingredient(f"{folder}/{path}", "data", name, sha256, part=part, made_as=made_as)
        yield own("stdout", "data" if prints_data else "stdout", f"{folder}/{payload.stdout}")
        if payload.stderr != payload.stdout:
            yield own("stderr", "stderr", f"{folder}/{payload.stderr}")


def _origin(base: str, entries: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """Where a catalogue file lay in its job's folder, as far as is known, and the entries that name it."""
    names = ((entry, posixpath.basename(entry)) for entry in entries)
    made_as = tuple(entry for entry, name in names if name == base or fnmatchcase(base, name))
    folder, *others = {posixpath.dirname(entry) for entry in made_as} or {""}
    return posixpath.join("" if others or has_magic(folder) else folder, base), made_as
