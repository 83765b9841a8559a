"""Keeps the seeds of a sample's subjobs distinct once it has more events than there are seeds."""

from collections.abc import Sequence

from dirac_wms import jdl
from dirac_wms.core.errors import Conflict
from dirac_wms.db.database import chunks
from dirac_wms.jdl.subjobs import seeds
from dirac_wms.services.common.steps import CHUNK, Steps
from dirac_wms.services.jobdb.descriptions import Descriptions


def spare_seeds(
    descriptions: Descriptions, earlier: Sequence[int], description: jdl.Description, start: int
) -> Steps[dict[int, int]]:
    """By index, other seeds for those subjobs from `start` on whose usual one is taken.

    It may be by the subjobs before them, or by those of the `earlier` parts of the sample.
    """
    events = description.events
    if events.sample.events <= seeds.LARGEST:
        return {}
    parts = []
    for parent_id in earlier:
        part = descriptions.get(parent_id).description
        if not part.count:
            raise Conflict(
                f"job {parent_id} is still being measured, so its seeds aren't known, and they start again "
                f"after {seeds.LARGEST:,} events: extend it once it has been sized"
            )
        parts.append((part.events, part.count))
    taken, spare = set[int](), dict[int, int]()
    for of_part, count in (*parts, (events, start)):
        for some in chunks(range(count), CHUNK):
            taken.update(map(of_part.seed_of, some))
            yield len(some)
    for some in chunks(range(start, events.cut.count if events.cut else description.count or 0), CHUNK):
        spare.update(seeds.spare_seeds(taken, ((index, events.range_of(index).first) for index in some)))
        yield len(some)
    return spare
