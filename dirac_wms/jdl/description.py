"""A checked job description, from which any subjob can be had without expanding the others."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from types import MappingProxyType
from typing import Any, NoReturn

from dirac_wms.core.campaigns.merging import Layout
from dirac_wms.core.campaigns.splitting import Extension
from dirac_wms.core.errors import JdlError
from dirac_wms.core.limits import NAME_CHARACTERS, SUBJOBS
from dirac_wms.core.spec import Label, MergeRule, Needs, NodeOutput, Payload, Retries
from dirac_wms.jdl import inputs, outputs, values
from dirac_wms.jdl.changes import compiled
from dirac_wms.jdl.combined.blocks import Within
from dirac_wms.jdl.fields import Entries, setting
from dirac_wms.jdl.job import Fields, Job
from dirac_wms.jdl.placeholders import render
from dirac_wms.jdl.planning import Plan, plan
from dirac_wms.jdl.subjobs import splits
from dirac_wms.jdl.subjobs.expansion import AS_WRITTEN, EventDivision, Events, FileSplit, checked_count
from dirac_wms.jdl.subjobs.merging import Merge
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.source import Place, Warnings

_NO_CHANGES: Mapping[str, str] = MappingProxyType({})


class Description:
    """Immutable, and safe to share between threads. `load` and `parse` make these.

    A method that takes an index costs the same for any index. It raises JdlError if that subjob's value is
    wrong, and IndexError if there is no such subjob. A plain job's index is 0.
    """

    text: str  # self-contained: `parse(text, dialect=dialect)` gives the same description
    dialect: str
    kind: str  # job, parametric, collection, dag, events, production, files or combined
    count: int | None  # without a merge job; None until the catalogue or `--arg` settles it
    room: int  # the most subjobs of a campaign that grows, or 0
    needs_args: bool
    depends_on: tuple[int, ...]
    max_running: int  # 0 is no limit
    limit_growth: int  # 0 if it isn't given, as are the next four
    max_wait_seconds: int
    expiry_time: int
    not_before: int
    deadline: int
    holds_on_failures: bool
    speculates: bool
    replaces_output: bool
    allows_partial_input: bool
    lifetime_seconds: int | None
    notify: str  # a Jabber address, or empty
    node_names: tuple[str, ...]
    edges: tuple[tuple[int, int], ...]  # (before, after), by index
    merge: MergeRule | None
    refusals: tuple[str, ...]  # why `submit` won't take it, each with its file, line and column
    parse_steps: int  # a measure of its memory, if a server has parsed it
    _entries: Entries
    _start: Place
    _warnings: tuple[str, ...]
    _plan: Plan
    _division: EventDivision
    _end: int

    def __init__(
        self,
        text: str,
        entries: Entries,
        start: Place,
        dialect: str,
        made: Plan,
        warnings: Sequence[str],
        refusals: Sequence[str],
        parse_steps: int,
        division: EventDivision = AS_WRITTEN,
    ) -> None:
        count = made.expansion.count
        vars(self).update(
            text=text,
            dialect=dialect,
            kind=made.expansion.kind,
            count=count,
            room=made.expansion.room,
            needs_args=made.lacks_args,
            depends_on=setting(entries, "DependsOn", made.lacks_args) or (),
            max_running=setting(entries, "MaxRunning", made.lacks_args) or 0,
            limit_growth=setting(entries, "LimitGrowth", made.lacks_args) or 0,
            max_wait_seconds=setting(entries, "MaxWaitTime", made.lacks_args) or 0,
            expiry_time=setting(entries, "ExpiryTime", made.lacks_args) or 0,
            not_before=setting(entries, "NotBefore", made.lacks_args) or 0,
            deadline=setting(entries, "Deadline", made.lacks_args) or 0,
            holds_on_failures=setting(entries, "HoldOnFailures", made.lacks_args) is not False,
            speculates=bool(setting(entries, "Speculate", made.lacks_args)),
            replaces_output=bool(setting(entries, "ReplaceOutput", made.lacks_args)),
            allows_partial_input=bool(setting(entries, "AllowPartialInput", made.lacks_args)),
            lifetime_seconds=setting(entries, "Lifetime", made.lacks_args),
            notify=setting(entries, "Notify", made.lacks_args) or "",
            node_names=tuple(job.position.node_name for job in made.nodes),
            edges=made.edges,
            merge=made.merge.rule if made.merge else None,
            refusals=tuple(refusals),
            parse_steps=parse_steps,
            _entries=entries,
            _start=start,
            _warnings=tuple(warnings),
            _plan=made,
            _division=division,
            _end=count or SUBJOBS,
        )

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Description can't be changed")

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings)

    @property
    def entries(self) -> Mapping[str, tree.Entry]:
        """The file's own attributes, by their keys."""
        return self._entries

    def require_no_refusal(self) -> None:
        if self.refusals:
            raise JdlError("\n".join(self.refusals))

    @property
    def layout(self) -> Layout:
        """A split whose count isn't known yet has one subjob here."""
        return Layout.of_one(self.count or 1, self.merge.fan_in if self.merge else None)

    @property
    def parts(self) -> Sequence["Description"]:
        """Itself. If it is `combined`, one for each value or split node, and one for the other nodes."""
        return (self,)

    def at(self, position: int) -> tuple["Description", int]:
        """The part that describes this subjob or merge, and its position in that part."""
        return self, position

    @property
    def within(self) -> Within:
        return self._plan.within or Within()

    @property
    def ends(self) -> Sequence[int]:
        """The subjobs that are checked in advance: every node, but only the first and last of a split."""
        count = self.count or 1
        return range(count) if self.node_names else sorted({0, count - 1})

    @property
    def divides_files(self) -> bool:
        return any(part.kind == "files" for part in self.parts)

    @property
    def split_inputs(self) -> list[str]:
        """As written, the InputData of all that is split by files."""
        splits = dict.fromkeys(part.file_split.input_data for part in self.parts if part.kind == "files")
        return [entry for split in splits for entry in split]

    def node_inputs(self, index: int) -> tuple[NodeOutput, ...]:
        return self._job(index).position.node_inputs

    def _job(self, index: int) -> Job:
        if not 0 <= index < self._end:
            raise IndexError(f"there is no subjob {index} among {self._end}")
        return self._plan.nodes[index] if self.node_names else self._plan.root

    def fields(self, index: int) -> Fields:
        """The compiled attributes of a node, or those that all the subjobs share."""
        return self._job(index).fields

    def attributes(self, index: int) -> dict[str, Any]:
        """JSON values under canonical names, with `%j` left in place."""
        job = self._job(index)
        shown = job.attributes(index)
        if self.is_measured and (needs := self.needs(index)).time_is_computed:
            shown |= {"CPUTime": needs.expected_seconds} | (
                {"Memory": needs.memory_mb} if needs.memory_mb else {}
            )
        if taken := job.position.node_inputs:
            shown["InputSandbox"] = [*shown.get("InputSandbox", ()), *(output.name for output in taken)]
        return shown

    def parameter_key(self, index: int) -> str:
        """What a subjob of a parametric job covers, whatever the other subjobs are."""
        return outputs.parameter_key(self._plan.expansion, index)

    def node_name(self, index: int) -> str:
        """Empty outside a collection or DAG."""
        return self._job(index).position.node_name

    def label(self, index: int | None, job_id: int | str) -> Label:
        """With None, the parent's own label, in which only `%j` is filled."""
        if index is not None:
            return self._job(index).label(index, job_id)
        texts = []
        for key in ("JobName", "JobGroup", "JobType"):
            items = values.flat(self._entries[key].value) if key in self._entries else []
            template = self._plan.expansion.placeholders.of_parent().template(
                "".join(map(values.written, items))
            )
            texts.append(render(template, (0, str(job_id), ()))[:NAME_CHARACTERS])
        return Label(texts[0], texts[1], texts[2] if texts[2].strip() else "User")

    def retries(self, index: int) -> Retries:
        return self._job(index).retries(index)

    def needs(
        self, index: int, changes: Mapping[str, str] = _NO_CHANGES, also: tuple[str, ...] = ()
    ) -> Needs:
        """The same object for every subjob, unless something that matching sees varies.

        `also` has the lower-case names of more attributes that matching must see.
        """
        maker = self._job(index).needs
        if changes or also:
            maker = maker.changed(compiled(tuple(changes.items())), also)
        needs, events = maker.get(index), self._plan.expansion.events
        if events and events.cut:
            block = events.cut.find(index)[0]
            needs = replace(needs, memory_mb=needs.memory_mb or block.memory_mb)
            if block.seconds and "CPUTime" not in changes:
                needs = replace(needs, expected_seconds=block.seconds, time_is_computed=True)
        return needs

    def payload(self, index: int, job_id: int | str, input_data: Sequence[str] | None = None) -> Payload:
        """`input_data` is the group of files that the server gave a subjob of a split by files."""
        return self._job(index).payload(index, job_id, input_data)

    def names_inputs(self, index: int) -> bool:
        """False, cheaply, if this job's payload can have no input data and no remote input."""
        return not self._job(index).fields.keys().isdisjoint(("InputData", "InputFile", "InputSandbox"))

    @property
    def merge_job(self) -> Merge:
        if self._plan.merge is None:
            raise ValueError("this job has no merge")
        return self._plan.merge

    def local_inputs(self) -> Iterator[inputs.LocalInput]:
        """What all the subjobs and the merge take from the submitting machine, each key once."""
        made = self._plan
        jobs = [(job.fields, job.position) for job in made.nodes or [made.root]]
        if made.merge:
            jobs.append((made.merge.fields, made.root.position))
        own = made.root.fields
        root = {key: own[key] for key in made.within.inherited} if made.within else own
        return inputs.local_inputs(jobs, root, 1 if made.nodes else self.count or 1)

    def count_within(self, limit_seconds: int) -> int:
        """How many subjobs a split by events needs on a CE with this time limit. 0 is unknown."""
        return self.events.count_within(limit_seconds)

    @property
    def events(self) -> Events:
        if self._plan.expansion.events is None:
            raise ValueError("this job is not split by events")
        return self._plan.expansion.events

    @property
    def extension(self) -> Extension | None:
        return self._division.extension

    @property
    def first_index(self) -> int:
        """Of its first subjob. Those of an extension go on from the earlier parts'."""
        return self.extension.first_index if self.extension else 0

    @property
    def is_measured(self) -> bool:
        """Whether it is split by events into subjobs whose size its first few are to show."""
        return self.kind == "events" and self.events.cut is not None

    @property
    def targets(self) -> tuple[Fraction, int, int]:
        return splits.targets(self._entries)

    @property
    def file_split(self) -> FileSplit:
        if self._plan.expansion.file_split is None:
            raise ValueError("this job is not split by files")
        return self._plan.expansion.file_split

    @property
    def is_open_ended(self) -> bool:
        return bool((split := self._plan.expansion.file_split) and split.is_open)

    def resized(self, count: int) -> "Description":
        """This split by events or by files, with `count` subjobs. `text` doesn't record the count."""
        if self.kind not in ("events", "files"):
            raise ValueError("only a split by events or by files can be resized")
        if count == self.count:
            return self
        keys = ("Splittable",) if self.kind == "events" else ("Split", "FilesPerJob", "BytesPerJob")
        checked_count(count, next(self._entries[key] for key in keys if key in self._entries))
        return self._planned(count, self._division)

    def divided(self, division: EventDivision) -> "Description":
        """This split by events, as measured so far or as an extension. `text` doesn't record that."""
        return self if division == self._division else self._planned(None, division)

    def _planned(self, count: int | None, division: EventDivision) -> "Description":
        found = Warnings()
        made = plan(
            self._entries,
            self._start,
            self.dialect,
            found,
            count,
            within=self._plan.within,
            division=division,
        )
        refusals = list(dict.fromkeys((*self.refusals, *found.refusals())))
        return Description(
            self.text,
            self._entries,
            self._start,
            self.dialect,
            made,
            self._warnings,
            refusals,
            self.parse_steps,
            division,
        )

    def merge_payload(self, job_id: int | str) -> Payload:
        """Its executable is "" when the JDL names none."""
        return self.merge_job.payload(job_id)

    def merge_needs(self, changes: Mapping[str, str] = _NO_CHANGES, also: tuple[str, ...] = ()) -> Needs:
        """The first subjob's needs, or the root's if there are nodes, without the expected run time."""
        container = "Container" in self.merge_job.fields
        fields = compiled(tuple(changes.items()))
        needs = self._plan.root.needs.changed(fields, also).get(0)
        container &= needs.container
        credential = needs.credential and "DelegatedCredential" in self.merge_job.fields
        needs = replace(needs, cpu_limit_seconds=0, container=container, file_system="", pilot_level=2)
        needs = replace(needs, credential=credential)
        return (
            needs
            if any(field.name == "CPUTime" for field in fields)
            else replace(needs, expected_seconds=0, time_is_computed=False)
        )
