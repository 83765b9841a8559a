"""The description of a campaign of several blocks. It passes each question to the part that can answer it."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NoReturn

from dirac_wms.core.campaigns.merging import Layout
from dirac_wms.core.errors import JdlError
from dirac_wms.core.limits import JDL_BYTES, MB, NAME_CHARACTERS, SUBJOBS
from dirac_wms.core.pacing import steps_parsed
from dirac_wms.core.spec import Label, Needs, NodeOutput, Payload, Retries
from dirac_wms.jdl import inputs
from dirac_wms.jdl.combined import node_links
from dirac_wms.jdl.combined.blocks import MOST_SUBJOBS, Source
from dirac_wms.jdl.description import Description
from dirac_wms.jdl.fields import Entries, wrong
from dirac_wms.jdl.job import Fields
from dirac_wms.jdl.planning import Plan, plan
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.source import Place, Warnings, brief

_NO_CHANGES: Mapping[str, str] = {}


class Combined(Description):
    """Its kind is `combined`. It has no merge and no nodes itself: its parts have."""

    noun: str  # what a block is: a value or a node
    names: tuple[str, ...]  # by block, as are the next three
    folders: tuple[str, ...]  # that `output` makes
    blocks: tuple[tuple[Description, int], ...]  # its part, and the index there of its first job
    before: tuple[tuple[int, ...], ...]  # the blocks that it waits for
    suppliers: Mapping[int, Sequence[int]]  # see `node_links.suppliers`

    def __init__(
        self,
        text: str,
        entries: Entries,
        start: Place,
        dialect: str,
        sources: Sequence[Source],
        graph: Plan | None,
        warnings: Warnings,
    ) -> None:
        """`graph` has the nodes that aren't split, if there are Nodes."""
        noun = "node" if graph else "value"
        plain = None
        if graph and graph.nodes:
            plain = Description(text, entries, start, dialect, replace(graph, edges=()), (), (), 0)
        blocks, plain_indexes, size = [], iter(range(len(sources))), 0
        for source in sources:
            if plain and not source.within:
                blocks.append((plain, next(plain_indexes)))
                continue
            size += sum(len(tree.show(entry.value)) for entry in source.entries.values())
            if size > JDL_BYTES:
                raise start.too_large(f"written out for each {noun}, this is over {JDL_BYTES // MB} MB")
            try:
                made = plan(source.entries, start, source.dialect, warnings, within=source.within)
                if made.expansion.room:
                    raise wrong(source.entries["Splittable"], "EventsPerJob and CPUPerEvent give it no size")
            except JdlError as error:
                raise JdlError(f"{error.message} (for the {noun} {brief(source.name)})") from None
            blocks.append((Description(text, source.entries, start, source.dialect, made, (), (), 0), 0))
        before: list[list[int]] = [[] for _ in sources]
        for first, second in graph.edges if graph else ():
            before[second].append(first)
        suppliers: dict[int, list[int]] = {
            n: [] for n, (part, _) in enumerate(blocks) if part.kind == "files"
        }
        if graph:
            nodes = [node_links.Node(each.name, *block) for each, block in zip(sources, blocks, strict=True)]
            node_links.check(nodes, before, warnings)
            suppliers = node_links.suppliers(nodes, before, warnings)
        # What holds for the whole submission is the same in every part.
        vars(self).update(vars(blocks[0][0]))
        vars(self).update(
            kind="combined",
            dialect=dialect,
            needs_args=any(part.needs_args for part, _ in blocks),
            node_names=(),
            merge=None,
            refusals=tuple(warnings.refusals()),
            parse_steps=steps_parsed(),
            noun=noun,
            names=tuple(source.name for source in sources),
            folders=tuple(source.folder for source in sources),
            before=tuple(map(tuple, before)),
            suppliers=suppliers,
            _entries=entries,
            _warnings=tuple(warnings.messages()),
        )
        self._take(blocks)

    def _take(self, blocks: Sequence[tuple[Description, int]]) -> None:
        counts = [1 if part.node_names else part.count for part, _ in blocks]
        for name, count in zip(self.names, counts, strict=True):
            if (count or 0) > MOST_SUBJOBS:
                cause = f"makes {count:,} subjobs, and the limit for one is {MOST_SUBJOBS:,}"
                raise self._start.too_large(f"the {self.noun} {brief(name)} {cause}")
        fan_ins = (part.merge.fan_in if part.merge else None for part, _ in blocks)
        layout = Layout([(count or 1, fan_in) for count, fan_in in zip(counts, fan_ins, strict=True)])
        if layout.leaf_count > SUBJOBS:
            cause = f"the {self.noun}s make {layout.leaf_count:,} subjobs, and the limit is {SUBJOBS:,}"
            raise self._start.too_large(cause)
        parts = tuple(dict.fromkeys(part for part, _ in blocks))
        vars(self).update(
            blocks=tuple(blocks),
            count=layout.leaf_count if all(counts) else None,
            refusals=tuple(dict.fromkeys((*self.refusals, *(r for part in parts for r in part.refusals)))),
            _layout=layout,
            _parts=parts,
        )

    _layout: Layout
    _parts: tuple[Description, ...]

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def parts(self) -> Sequence[Description]:
        return self._parts

    def at(self, position: int) -> tuple[Description, int]:
        if not 0 <= position < self._layout.total:
            raise IndexError(f"there is no job {position} among {self._layout.total}")
        block = self._layout.block(position)
        part, start = self.blocks[block.number]
        return part, start + block.local(position)

    def name_at(self, position: int) -> str:
        return self.names[self._layout.block(position).number]

    def awaited(self, position: int) -> list[range]:
        """The positions of the jobs that must have succeeded before this one starts."""
        layout = self._layout
        before = self.before[layout.block(position).number] if position < layout.leaf_count else ()
        return [layout.blocks[number].results for number in before]

    def with_counts(self, counts: Sequence[int]) -> "Combined":
        """With so many subjobs in each block. 0 leaves a block as it is."""
        resized = copy(self)
        resized._take(
            [
                (part.resized(count) if count and part.kind in ("events", "files") else part, start)
                for (part, start), count in zip(self.blocks, counts, strict=True)
            ]
        )
        return resized

    def _job(self, index: int) -> NoReturn:
        raise NotImplementedError("ask the part that `at` gives")

    def fields(self, index: int) -> Fields:
        part, own = self.at(index)
        return part.fields(own)

    def attributes(self, index: int) -> dict[str, Any]:
        part, own = self.at(index)
        return part.attributes(own)

    def node_name(self, index: int) -> str:
        return self.name_at(index) if self.noun == "node" else ""

    def label(self, index: int | None, job_id: int | str) -> Label:
        """Without a JobName, a subjob is named by its value or its node."""
        if index is None:
            return super().label(None, job_id)
        part, own = self.at(index)
        label = part.label(own, job_id)
        return label if label.name else label._replace(name=self.name_at(index)[:NAME_CHARACTERS])

    def retries(self, index: int) -> Retries:
        part, own = self.at(index)
        return part.retries(own)

    def needs(
        self, index: int, changes: Mapping[str, str] = _NO_CHANGES, also: tuple[str, ...] = ()
    ) -> Needs:
        part, own = self.at(index)
        return part.needs(own, changes, also)

    def payload(self, index: int, job_id: int | str, input_data: Sequence[str] | None = None) -> Payload:
        part, own = self.at(index)
        return self.with_positions(part.payload(own, job_id, input_data))

    def with_positions(self, payload: Payload) -> Payload:
        """A part names the nodes whose files a job takes. The campaign knows which jobs have those."""
        blocks = self._layout.blocks
        taken = tuple(NodeOutput(blocks[node].results[-1], name) for node, name in payload.node_inputs)
        return replace(payload, node_inputs=taken) if taken else payload

    def names_inputs(self, index: int) -> bool:
        part, own = self.at(index)
        return part.names_inputs(own)

    @property
    def ends(self) -> Sequence[int]:
        return sorted({end for block in self._layout.blocks for end in (block.leaves[0], block.leaves[-1])})

    def local_inputs(self) -> Iterator[inputs.LocalInput]:
        found: dict[str, inputs.LocalInput] = {}
        for each in (each for part in self.parts for each in part.local_inputs()):
            first = found.setdefault(each.key, each)
            paths = [inputs.input_key(one.folder, one.written) for one in (first, each)]
            if paths[0] != paths[1]:
                raise self._start.error(f"{each.written} is both {paths[0]} and {paths[1]}; rename one")
            found[each.key] = each if first.executable else first
        return iter(found.values())

    @property
    def merge_job(self) -> NoReturn:
        raise ValueError("each part has its own merge")

    @property
    def file_split(self) -> NoReturn:
        raise ValueError("each part has its own split")
