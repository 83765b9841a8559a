"""Which jobs' output stands for each value or node of a combined campaign, and the folder of each."""

from dataclasses import replace

from dirac_wms import jdl
from dirac_wms.core.campaigns.progress import Progress
from dirac_wms.services.jobdb.jobs import Job


def shown(parent: Progress, standing: set[int]) -> list[Progress]:
    """A block's final merge if it is among those that stand, or else all of the block's jobs."""
    spans: list[range] = []
    for block in parent.layout.blocks:
        is_merged = block.merges and parent.first_id + block.merges[-1] in standing
        spans += [block.results] if is_merged else [block.leaves, block.merges]
    made = (range(span.start, min(span.stop, parent.created)) for span in spans)
    return [replace(parent, first_id=parent.ids(span).start, total=len(span)) for span in made if span]


def folder(description: jdl.Combined, job: Job, is_result: bool) -> str:
    """A job's id is a folder below its block's, since a value may be a number too."""
    own = f"{job.parent_id}/{description.folders[description.layout.block(job.position).number]}"
    return own if is_result or description.at(job.position)[0].node_names else f"{own}/{job.id}"
