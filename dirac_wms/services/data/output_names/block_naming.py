"""Names the output of a campaign of several blocks, each as if it were a campaign of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from dirac_wms import jdl
from dirac_wms.core.spec import Payload
from dirac_wms.services.data.output_names.naming import (
    IN_A_BLOCK,
    Batch,
    Cover,
    Merged,
    Namer,
    Producer,
    Share,
)


class _AboveItsFolder(Namer):
    """Gives the outlines that a block shares with any other split of the same OutputPath."""

    @property
    def block_folder(self) -> str:
        return ""


@dataclass(frozen=True)
class BlockNamer(Namer):
    description: jdl.Combined

    @cached_property
    def _namers(self) -> dict[jdl.Description, tuple[Namer, Namer]]:
        return {}

    def _pair(self, part: jdl.Description) -> tuple[Namer, Namer]:
        if part not in self._namers:
            same = self.owner, self.group, self.root_id, part, self.edition
            self._namers[part] = Namer(*same), _AboveItsFolder(*same)
        return self._namers[part]

    def of_part(self, part: jdl.Description) -> Namer:
        return self._pair(part)[0]

    @cached_property
    def _writing(self) -> list[Namer]:
        return [namer for namer in map(self.of_part, self.description.parts) if namer.writes]

    @cached_property
    def writes(self) -> bool:
        return any(self.of_part(part).writes for part in self.description.parts)

    @cached_property
    def has_only_new_names(self) -> bool:
        return all(namer.has_only_new_names for namer in self._writing)

    @cached_property
    def outlines(self) -> list[str]:
        return sorted({outline for namer in self._writing for outline in namer.outlines})

    def in_outline(self, batch: Batch) -> Batch:
        whole = [namer.in_outline(Batch()) for namer in self._writing]
        batch.outlines = sorted({outline for each in whole for outline in each.outlines})
        batch.covers += (cover for each in whole for cover in each.covers)
        return batch

    def add_job(self, batch: Batch, job_id: int, position: int, payload: Payload) -> None:
        part, index = self.description.at(position)
        namer, above = self._pair(part)
        namer.add_job(batch, job_id, index, payload)
        leaves = self.description.layout.block(position).leaves
        ids = range(job_id - position + leaves.start, job_id - position + leaves.stop)
        batch.share = Share(namer, leaves, ids)
        if position not in leaves:
            batch.merges[job_id] = Merged(self.root_id, ids)
        elif namer.block_folder:
            batch.covers += (Cover(each, IN_A_BLOCK, job_id, 0) for each in above.shared_outlines(0))

    def payloads(
        self, producer: Producer, groups: Sequence[Sequence[str]]
    ) -> Iterator[tuple[int, int, Payload]]:
        """Each block's merge comes right after its subjobs."""
        for number, (part, _) in enumerate(self.description.blocks):
            if self.of_part(part).writes:
                yield from self._of_block(number, producer, groups)

    def _of_block(
        self, number: int, producer: Producer, groups: Sequence[Sequence[str]]
    ) -> Iterator[tuple[int, int, Payload]]:
        block, (part, start) = self.description.layout.blocks[number], self.description.blocks[number]
        first_id, leaves, namer = producer.first_id, block.leaves, self.of_part(part)
        if part.node_names:
            yield first_id + leaves[0], leaves[0], part.payload(start, first_id + leaves[0])
            return
        own = groups[leaves.start : leaves.stop] if part.kind == "files" else ()
        for job_id, index, payload in namer.payloads(namer.producer(first_id + leaves.start, 0), own):
            yield job_id, leaves[index], payload
        # While the ids are unknown, an outline stands for the merges.
        if namer.merge_writes and producer.has(merge_id := first_id + block.merges[-1]):
            yield merge_id, block.merges[-1], part.merge_payload(merge_id)
