"""Fails a pattern that matches two results of the same work."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput
from dirac_wms.db.database import Database, Transaction
from dirac_wms.services import lineage
from dirac_wms.services.data.covers import covers_of, made_from, overlapping
from dirac_wms.services.data.naming import Cover, lies_under
from dirac_wms.services.data.producers import final_merges, in_one_submission, merged_by, originals


def require_once(tx: Transaction, archive: Database, pattern: str, rows: Sequence[Any]) -> None:
    """`rows` are the pattern's matches."""
    if len(made := {row.name: row.job_id for row in rows if row.job_id}) < 2:
        return
    first = originals(tx, made.values())
    made = {name: first[job_id] for name, job_id in made.items()}
    for both in chain(_with_merged(tx, made), _sent_twice(tx, made), _split_and_whole(tx, archive, made)):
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
        others = [*(row.job_id for row in rows), *final_merges(tx, (row.root_id for row in rows))]
        for job_id in (job_id for job_id in others if job_id in names):
            yield f"{both} {names[job_id]}, another result of the same work"


def _sent_twice(tx: Transaction, made: Mapping[str, int]) -> Iterator[str]:
    """Results of one place for the same events, files or parameter, which the first edition allowed."""
    if in_one_submission(tx, min(made.values()), max(made.values())):
        return
    names = defaultdict(list)
    for name, job_id in made.items():
        names[job_id].append(name)
    # In this order, if any two covers overlap then two neighbours do.
    before, name_before = Cover("", "", 0, 0), ""
    for cover in sorted(covers_of(tx, list(names))):
        if name := next((each for each in names[cover.job_id] if lies_under(cover.outline, each)), ""):
            is_within = before.events and cover.events and cover.span[0] in before.span
            if cover.outline == before.outline and (is_within or cover.start == before.start):
                yield f"{name_before} and {name}, results of the same work"
            before, name_before = cover, name


def _split_and_whole(tx: Transaction, archive: Database, made: Mapping[str, int]) -> Iterator[str]:
    """Files of one base name, where that in a folder above was made from the other or from its input.

    Where a split and a plain job wrote to one place, only their catalogue input can show that they differ.
    """
    pairs = list(_nested(made)) if len({name.count("/") for name in made}) > 1 else []
    if not pairs:
        return
    job_ids = sorted({made[name] for pair in pairs for name in pair})
    read, covered = defaultdict[int, set[str]](set), defaultdict[int, set[str]](set)
    places = defaultdict[int, set[str]](set)
    # A job is in the archive before it leaves the Job DB.
    live = lineage.uses(tx, job_ids, "read")
    for (job_id, _), uses in (live | archive.read(lambda old: lineage.uses(old, job_ids, "read"))).items():
        read[job_id].update(use.name for use in uses)
    for cover in covers_of(tx, job_ids):
        covered[cover.job_id].add(cover.start)
        places[cover.job_id].add(cover.outline)
    for upper, lower in pairs:
        whole, part = read[made[upper]], read[made[lower]]
        # Jobs may well share one input, such as a calibration, but not one that the work was split by.
        if lower in whole or (part and part <= whole) or not whole.isdisjoint(covered[made[lower]]):
            yield f"{upper} and {lower}, results of the same input"
        is_alike = made[upper] not in places and any(
            _is_place_of(o, upper) for o in places.get(made[lower], ())
        )
        if is_alike and not (whole and part):
            yield f"{upper} and {lower}, a plain job's result and a split's in the same place"


def _is_place_of(outline: str, name: str) -> bool:
    """Whether a split with this outline has the name's folder as its OutputPath."""
    return outline.startswith(f"{logical_names.folder(name)}**/") and logical_names.matches(outline, name)


def _nested(made: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    for lower, job_id in made.items():
        base = logical_names.base_name(lower)
        above = (folder + base for folder in logical_names.folders_above(lower))
        yield from ((upper, lower) for upper in above if made.get(upper, job_id) != job_id)
