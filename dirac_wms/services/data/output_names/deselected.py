"""Keeps a redone split by files from leaving the results of files that its query has ceased to take."""

from collections.abc import Sequence

import sqlalchemy as sa

from dirac_wms.core.errors import Conflict
from dirac_wms.db.tables.data_tables import covers
from dirac_wms.services.common.steps import QUERY_COST, Read, Steps, read_chunks
from dirac_wms.services.data.output_names.coverage import results_of
from dirac_wms.services.data.output_names.naming import Namer
from dirac_wms.services.data.pattern_sets import PatternSet
from dirac_wms.services.jobdb.descriptions import Descriptions

_HERE = covers.c.outline == sa.bindparam("outline")
_ROOTS = sa.select(covers.c.root_id).where(_HERE, covers.c.root_id != sa.bindparam("root")).distinct()
_OF_ROOT = sa.select(covers).where(_HERE, covers.c.root_id == sa.bindparam("root"))


def require_none_deselected(
    read: Read, descriptions: Descriptions, namer: Namer, inputs: PatternSet, chosen: Sequence[str]
) -> Steps[None]:
    """Another query that takes none of an earlier campaign's files is for another part of the data."""
    query, taken = namer.description.file_split.query, set(chosen)
    for outline in namer.covered_outlines:
        for (root_id,) in read(lambda tx: tx.rows(_ROOTS, outline=outline, root=namer.root_id)):  # noqa: B023
            earlier = descriptions.get(root_id).description
            yield QUERY_COST
            queries = {part.file_split.query for part in earlier.parts if part.kind == "files"}
            rows = read(lambda tx: tx.rows(_OF_ROOT, outline=outline, root=root_id)) if queries else ()  # noqa: B023
            yield len(rows) // 4
            if query not in queries and taken.isdisjoint(row.start for row in rows):
                continue
            left = {}
            for row in rows:
                if (
                    row.job_id != root_id
                    and row.start not in taken
                    and row.start.startswith("/")
                    and (yield from inputs.overlapping(row.start))
                ):
                    left[row.job_id] = row
                yield 1
            found = yield from read_chunks(
                read, lambda tx, rows: results_of(tx, rows).items(), [*left.values()]
            )
            own = [
                (file.name, job_id) for job_id, files in found for file in files if file.owner == namer.owner
            ]
            if own:
                name, job_id = min(own)
                more = f" and {len(own) - 1:,} more like it" if len(own) > 1 else ""
                raise Conflict(
                    f"{name} is made from {left[job_id].start}, which InputDataQuery no longer takes, so it "
                    f"would stay among the new results. Remove it{more} with `dirac-wms data rm`, "
                    "or write to another OutputPath",
                    name=name,
                )
