"""Fails a pattern that matches two results of the same work."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput
from dirac_wms.db.database import Database, Transaction
from dirac_wms.services import lineage
from dirac_wms.services.data.covers import covers_of, made_from, overlapping
from dirac_wms.services.data.producers import load_producers, merged_by


def require_once(tx: Transaction, archive: Database, pattern: str, rows: Sequence[Any]) -> None:
    """`rows` are the pattern's matches."""
    made = {row.name: row.job_id for row in rows if row.job_id}
    for doubles in (_with_merged(tx, made), _split_and_whole(tx, archive, made)) if len(made) > 1 else ():
        for both in doubles:
            raise BadInput(
                f"the input {pattern} matches both {both}, which would count twice: "
                "narrow the pattern to one or the other, or remove one with `data rm`"
            )


def _with_merged(tx: Transaction, made: Mapping[str, int]) -> Iterator[str]:
    names = {job_id: name for name, job_id in made.items()}
    for merge_id, merged in merged_by(tx, names).items():
        both = f"the merged file {names[merge_id]} and"
        for job_id in (job_id for job_id in range(merged.first_id, merge_id) if job_id in names):
            yield f"{both} its part {names[job_id]}"
        rows = overlapping(tx, merged.job_id, made_from(tx, [merge_id]))
        other_merges = (
            other.merge_id or 0 for other in load_producers(tx, (r.root_id for r in rows)).values()
        )
        for job_id in (
            job_id for job_id in (*(row.job_id for row in rows), *other_merges) if job_id in names
        ):
            yield f"{both} {names[job_id]}, another result of the same work"


def _split_and_whole(tx: Transaction, archive: Database, made: Mapping[str, int]) -> Iterator[str]:
    """Files of one base name, where that in a folder above was made from the other or from its input."""
    pairs = list(_nested(made)) if len({name.count("/") for name in made}) > 1 else []
    if not pairs:
        return
    job_ids = sorted({made[name] for pair in pairs for name in pair})
    read, covered = defaultdict[int, set[str]](set), defaultdict[int, set[str]](set)
    # A job is in the archive before it leaves the Job DB.
    live = lineage.uses(tx, job_ids, "read")
    for (job_id, _), uses in (live | archive.read(lambda old: lineage.uses(old, job_ids, "read"))).items():
        read[job_id].update(use.name for use in uses)
    for cover in covers_of(tx, job_ids):
        covered[cover.job_id].add(cover.start)
    for upper, lower in pairs:
        whole, part = read[made[upper]], read[made[lower]]
        # Jobs may well share one input, such as a calibration, but not one that the work was split by.
        if lower in whole or (part and part <= whole) or not whole.isdisjoint(covered[made[lower]]):
            yield f"{upper} and {lower}, results of the same input"


def _nested(made: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    for lower, job_id in made.items():
        base = logical_names.base_name(lower)
        above = (folder + base for folder in logical_names.folders_above(lower))
        yield from ((upper, lower) for upper in above if made.get(upper, job_id) != job_id)
