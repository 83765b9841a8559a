"""The logical names that a submission's jobs write, and what each of those jobs covers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

from dirac_wms import jdl
from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput, JdlError, TooLarge
from dirac_wms.core.limits import OUTPUT_ENTRIES
from dirac_wms.core.pacing import pace
from dirac_wms.core.spec import Payload
from dirac_wms.jdl import outputs

if TYPE_CHECKING:
    from dirac_wms.services.data.output_names.claim_search import Survey

# One transaction claims the names of this many jobs, or fewer if they have this many rows.
BATCH_JOBS = 500
_BATCH_ROWS = 1500
_EVENT_DIGITS = 19
_NODE = "the node "
# The start of a cover that says only that a value's or a split node's subjob writes below that outline.
IN_A_BLOCK = "a part of a combined split"
SPLITS = ("files", "events", "parametric", "production")


class Producer(NamedTuple):
    """A row of `producers`."""

    job_id: int
    owner: str
    owner_group: str
    first_id: int
    last_id: int
    merge_id: int | None
    replaces: bool
    taken_by: int = 0
    wrote: bool = False
    repeats: int | None = None

    def has(self, job_id: int) -> bool:
        return self.first_id <= job_id <= self.last_id


class Cover(NamedTuple):
    """The input file, parameter, node or range of events for which a job makes what `outline` matches."""

    outline: str
    start: str
    job_id: int
    events: int

    @property
    def span(self) -> range:
        return range(int(self.start), int(self.start) + self.events)

    @property
    def is_file(self) -> bool:
        return self.start.startswith("/")

    @property
    def is_node(self) -> bool:
        return self.start.startswith(_NODE)

    @property
    def is_marker(self) -> bool:
        return self.start == IN_A_BLOCK

    def in_words(self) -> str:
        return f"the events {self.span[0]} to {self.span[-1]}" if self.events else self.start


class Merged(NamedTuple):
    """What a final merge is made from."""

    root_id: int
    job_ids: range


class Share(NamedTuple):
    """The block that some jobs belong to. What they replace must be covered by that block."""

    namer: "Namer"
    positions: range  # of its subjobs
    job_ids: range


def event_key(event: int) -> str:
    return f"{max(event, 0):0{_EVENT_DIGITS}}"


def lies_under(outline: str, name: str) -> bool:
    """For a name or a glob of a job with this outline. The first edition added a folder named by its id."""
    folder, _, base = name.rpartition("/")
    above, _, last = folder.rpartition("/")
    return logical_names.overlap(outline, name) or (
        last.isdigit() and logical_names.overlap(outline, f"{above}/{base}")
    )


@dataclass(slots=True)
class Batch:
    """What some jobs of one submission will write. A name may be a glob within its folder."""

    names: list[tuple[int, str]] = field(default_factory=list)  # each with its job
    covers: list[Cover] = field(default_factory=list)
    outlines: list[str] = field(default_factory=list)  # for the jobs whose names aren't listed yet
    stale: list[str] = field(default_factory=list)  # earlier results, which its first job is to remove
    merges: dict[int, Merged] = field(default_factory=dict)  # the final ones of blocks, by id
    share: Share | None = None  # in a campaign of several blocks
    survey: "Survey | None" = None  # of its names, so that checking them under the lock is quick
    sample_id: int = 0  # of the sample that it extends
    drops_merged: bool = (
        False  # it replaces work with no merge of its own, so an earlier merged file is stale
    )


@dataclass(frozen=True)
class Namer:
    owner: str
    group: str
    root_id: int
    description: jdl.Description
    edition: int = jdl.EDITION

    @property
    def folder_id(self) -> int:
        """The default OutputPath. All the parts of a sample have the same."""
        return self.description.extension.earlier[0] if self.description.extension else self.root_id

    def name(self, job_id: int, position: int, payload: Payload, file: str) -> str:
        """Of a file in the job's folder. It isn't checked."""
        base = PurePosixPath(file).name
        for entry in filter(logical_names.is_logical, payload.output_data):
            if base in (named := PurePosixPath(entry).name, f"{named}.tar"):
                return logical_names.folder(logical_names.clean(entry)) + base
        return self._folder(job_id, position, payload) + base

    def _folder(self, job_id: int, position: int, payload: Payload) -> str:
        path, subfolder = payload.output_path or str(self.folder_id), payload.output_subfolder
        if self.edition == 1:
            # A campaign keeps the kind of names that it began with.
            path = payload.output_path or str(job_id)
            subfolder = str(job_id) if payload.output_path and self._had_subfolder(position, payload) else ""
        return logical_names.folder(logical_names.clean(f"{self._absolute(path)}/{subfolder}/x"))

    def _had_subfolder(self, position: int, payload: Payload) -> bool:
        description = self.description
        if description.node_names:
            return bool(payload.output_subfolder)
        count = description.count or 1
        return position < count != 1 and outputs.had_id_subfolders(description.fields(0))

    def _absolute(self, path: str) -> str:
        return path if path.startswith("/") else f"{logical_names.home(self.group, self.owner)}/{path}"

    def names(self, job_id: int, position: int, payload: Payload) -> list[str]:
        """One for each entry of OutputData, checked."""
        if len(payload.output_data) > OUTPUT_ENTRIES and self.edition > 1:
            raise TooLarge(
                f"OutputData may have at most {OUTPUT_ENTRIES:,} entries: use a glob such as *.root"
            )
        entries: dict[str, str] = {}
        pace(10 * len(payload.output_data))
        for entry in payload.output_data:
            is_logical = logical_names.is_logical(entry)
            base = PurePosixPath(entry).name.replace("**", "*")
            name = entry if is_logical else self._folder(job_id, position, payload) + base
            name = logical_names.clean_new(name, patterns=not is_logical)
            other = entries.setdefault(name, entry)
            if PurePosixPath(other) != PurePosixPath(entry) and not logical_names.is_pattern(name):
                raise BadInput(f"in OutputData, both {other} and {entry} would be {name}")
        return list(entries)

    @cached_property
    def merge_writes(self) -> bool:
        return bool(self.description.merge and self.description.merge_payload(0).output_data)

    @cached_property
    def writes(self) -> bool:
        positions = range(len(self.description.node_names) or 1)
        return self.merge_writes or any("OutputData" in self.description.fields(n) for n in positions)

    @cached_property
    def has_only_new_names(self) -> bool:
        positions = range(len(self.description.node_names) or 1)
        fields = [self.description.fields(n) for n in positions]
        return not self.merge_writes and all(outputs.names_only_ids(each) for each in fields)

    def producer(self, first_id: int, total: int) -> Producer:
        """`total` counts the jobs that run, and is 0 while that is unknown."""
        last_id = first_id + total - 1
        merge_id = last_id if total and self.merge_writes else None
        replaces = self.description.replaces_output
        return Producer(self.root_id, self.owner, self.group, first_id, last_id, merge_id, replaces)

    @cached_property
    def outlines(self) -> list[str]:
        """Patterns that match all that the subjobs write."""
        positions = range(len(self.description.node_names) or 1)
        return sorted({outline for position in positions for outline in self._outlines_at(position)})

    def _outlines_at(self, position: int) -> Iterator[str]:
        path, entries = outputs.outline(self.description.fields(position))
        folder = self._absolute(path or ("*" if self.edition == 1 else str(self.folder_id)))
        folder += f"/{self.block_folder}" * bool(self.block_folder)
        if entries and (self.edition == 1 or self._has_subfolder(position)):
            folder += "/**"
        for entry in entries:
            name = entry if logical_names.is_logical(entry) else f"{folder}/{PurePosixPath(entry).name}"
            yield logical_names.clean(name, patterns=True)

    @property
    def block_folder(self) -> str:
        return self.description.within.subfolder

    def _has_subfolder(self, position: int) -> bool:
        if split := self.description.kind == "files" and self.description.file_split.input_data[:1]:
            # The entry may be the very folder below which the subfolders are named, and no file in it.
            return self.description.payload(0, 0, [f"{split[0]}x"]).output_subfolder != self.block_folder
        return self.description.payload(position, 0).output_subfolder != self.block_folder

    @cached_property
    def covered_outlines(self) -> list[str]:
        """Those under which another submission's result could stand for the same work."""
        if self.description.kind not in SPLITS:
            return []
        if shared := self.shared_outlines(0):
            return shared
        # What a merged file is made from must be known even so.
        own_folder = self._absolute(f"{self.folder_id}/")
        is_shared = any(not name.startswith(own_folder) for name in self._as_today._merge_outlines)
        return [own_folder] if is_shared else []

    def shared_outlines(self, position: int) -> list[str]:
        """As today's edition writes them, so that the same JDL has the same outlines in every edition."""
        if outputs.names_ids(self.description.fields(position)):
            return []
        own_folder = self._absolute(f"{self.folder_id}/")
        return sorted(
            {name for name in self._as_today._outlines_at(position) if not name.startswith(own_folder)}
        )

    @cached_property
    def _as_today(self) -> "Namer":
        return replace(self, edition=jdl.EDITION)

    @cached_property
    def _merge_outlines(self) -> list[str]:
        if not self.merge_writes:
            return []
        payload = self.description.merge_payload("*")
        folder = self._absolute(payload.output_path or ("*" if self.edition == 1 else str(self.folder_id)))
        folder += f"/{payload.output_subfolder}" * bool(payload.output_subfolder)
        names = (
            entry if logical_names.is_logical(entry) else f"{folder}/{PurePosixPath(entry).name}"
            for entry in payload.output_data
        )
        return [logical_names.clean(name, patterns=True) for name in names]

    @cached_property
    def input_patterns(self) -> list[str]:
        """Of a split by files."""
        written = self.description.file_split.input_data if self.description.kind == "files" else ()
        return list(
            filter(logical_names.is_pattern, (logical_names.clean(n, patterns=True) for n in written))
        )

    def parameter(self, position: int) -> str:
        return f"the parameter {self.description.parameter_key(position)}"

    def add_job(self, batch: Batch, job_id: int, position: int, payload: Payload) -> None:
        batch.names += ((job_id, name) for name in self.names(job_id, position, payload))
        batch.sample_id = self.folder_id if self.description.extension else 0
        if position >= (self.description.count or self.description.room or 1):
            return
        batch.drops_merged = self.description.replaces_output and not self.merge_writes
        if self.description.node_names and payload.output_subfolder:
            node = _NODE + payload.output_subfolder
            batch.covers += (Cover(outline, node, job_id, 0) for outline in self.shared_outlines(position))
        for outline in self.covered_outlines:
            if payload.events:
                batch.covers.append(
                    Cover(outline, event_key(payload.first_event or 0), job_id, payload.events)
                )
            elif self.description.kind != "files":
                batch.covers.append(Cover(outline, self.parameter(position), job_id, 0))
            else:
                batch.covers += (Cover(outline, name, job_id, 0) for name in payload.input_data)

    def in_outline(self, batch: Batch) -> Batch:
        """Adds what stands for the whole campaign until all of its names are listed."""
        # The merge's id isn't known yet, or else its names come with the last batch.
        batch.outlines = [*self.outlines, *self._merge_outlines]
        # Two campaigns that wait for the same pattern will cover the same files.
        for pattern in self.input_patterns:
            batch.covers += (Cover(name, pattern, self.root_id, 0) for name in self.covered_outlines)
        if self.description.is_measured:
            first, events = self.description.events.span
            batch.covers += (
                Cover(name, event_key(first), self.root_id, events) for name in self.covered_outlines
            )
        return batch

    def batches(
        self, producer: Producer, groups: Sequence[Sequence[str]] = (), strict: bool = True
    ) -> Iterator[Batch]:
        """Of all the jobs, in order. With `strict`, it raises BadInput if two would share a name."""
        batch, jobs, seen = Batch(), 0, _Writers(self.description)
        for job_id, position, payload in self.payloads(producer, groups):
            if batch.share and batch.share.namer.description is not self.description.at(position)[0]:
                yield batch
                batch, jobs = Batch(), 0
            start = len(batch.names)
            self.add_job(batch, job_id, position, payload)
            if strict:
                seen.add(position, (name for _, name in batch.names[start:]))
            if (jobs := jobs + 1) > BATCH_JOBS or len(batch.names) + len(batch.covers) >= _BATCH_ROWS:
                yield batch
                batch, jobs = Batch(), 0
        yield batch

    def payloads(
        self, producer: Producer, groups: Sequence[Sequence[str]]
    ) -> Iterator[tuple[int, int, Payload]]:
        """Each with its job's id and position."""
        for position in range(self.description.count or 1):
            job_id = producer.first_id + position
            try:
                yield (
                    job_id,
                    position,
                    self.description.payload(position, job_id, groups[position] if groups else None),
                )
            except JdlError:
                continue  # that subjob fails alone, and says why
        if merge_id := producer.merge_id:
            yield merge_id, merge_id - producer.first_id, self.description.merge_payload(merge_id)


class _Writers:
    """Which job of one submission writes each name."""

    def __init__(self, description: jdl.Description) -> None:
        self._description = description
        self._files: dict[str, int] = {}
        self._folders: dict[str, int] = {}

    def add(self, position: int, names: Iterable[str]) -> None:
        for name in names:
            if name in self._files or name in self._folders:
                raise self._clash(self._files.get(name, self._folders.get(name, 0)), position, name)
            self._files[name] = position
            while (name := name.rpartition("/")[0]) and name not in self._folders:
                if name in self._files:
                    raise self._clash(self._files[name], position, name)
                self._folders[name] = position

    def _clash(self, first: int, second: int, name: str) -> BadInput:
        return BadInput(
            f"both {self._who(first)} and {self._who(second)} would write {name}. "
            "Give each a name of its own in OutputPath, OutputData or MergeOutputData; "
            "subjobs whose names have no placeholder get a subfolder each"
        )

    def _who(self, position: int) -> str:
        if isinstance(whole := self._description, jdl.Combined):
            job = "a job" if position < whole.layout.leaf_count else "the merge"
            return f"{job} of the {whole.noun} {whole.name_at(position)}"
        if position >= (self._description.count or 1):
            return "the merge"
        node = self._description.node_name(position)
        return f"the node {node}" if node else f"subjob {position}"
